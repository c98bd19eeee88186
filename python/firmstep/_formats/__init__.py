"""File formats, apart from any running optimizer."""
