"""A formula and a table as arrays, with the map from terms to columns."""
