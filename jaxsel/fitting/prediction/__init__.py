"""Predicted means and observations, with their errors, for one model or a weighted set."""
