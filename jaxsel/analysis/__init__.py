"""Analyses that build on fits and searches: resampling, simulation, shrinkage and diagnostics."""
