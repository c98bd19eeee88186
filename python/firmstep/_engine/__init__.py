"""Compiled programs, and the module and session that run one. Nothing here needs a compiler."""
