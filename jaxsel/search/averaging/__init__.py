"""Coefficients and predictions averaged over the models of a search or a list."""
