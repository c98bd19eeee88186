"""AdamW and SGD over NumPy arrays: groups, state, planning, and saving a live optimizer."""
