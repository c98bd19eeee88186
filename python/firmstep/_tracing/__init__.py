"""Captures a torch model as a graph, for the compiler and for ExecuTorch."""
