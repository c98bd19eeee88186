"""Training sessions: a module and an optimizer, with batching, accumulation and resume."""
