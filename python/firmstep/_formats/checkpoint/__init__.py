"""Checkpoints as Python objects, and the bridge to the core, which alone knows their format."""
