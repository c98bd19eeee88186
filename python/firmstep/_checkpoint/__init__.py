"""The names by which stored pickles know a `Checkpoint`."""
