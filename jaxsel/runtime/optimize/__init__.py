"""Optimizers for batches of small problems."""
