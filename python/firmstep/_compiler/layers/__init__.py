"""The layers of a network, each as a function from nodes to nodes, for any front end."""
