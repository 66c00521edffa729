"""A design joined to its model and solver, and the estimates, predictions and tests of fitted models."""
