"""Linear models, one at a time and by the block."""
