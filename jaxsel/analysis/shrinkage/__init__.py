"""Penalised fits: ridge, lasso and elastic-net paths, and slopes as random effects."""
