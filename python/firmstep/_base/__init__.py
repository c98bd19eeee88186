"""What every part needs: errors, sizes, tensors, files, memory and threads."""
