"""Fit every candidate, a chunk at a time, and merge the results of the chunks."""
