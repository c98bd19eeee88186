"""The operations of the graph. Each has its shape, gradient and kernel call in one place."""
