"""Turns a model into a program: a graph, its gradients, kernel calls, and their memory."""
