"""Replicates of a problem: the same models on other rows or responses."""
