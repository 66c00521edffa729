"""Plots of view records, with matplotlib. Each draws on the axes `ax`, or on new ones, and returns them."""
