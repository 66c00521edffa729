"""Repeat a fit, or a whole selection, on folds, bootstrap replicates and simulated responses.

An analysis has three steps. A sampler draws a `ReplicateBatch`, a `Selector` chooses models in each replicate, and the
analysis reduces those choices to its result. `driver.map_replicates` runs the first two in parallel chunks.
"""
