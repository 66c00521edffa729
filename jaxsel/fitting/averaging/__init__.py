"""The moments of weighted sets of models, and their estimates in the units of the data."""
