"""Runs and captures torch models for the compiler and for ExecuTorch, with one set of refusals."""
