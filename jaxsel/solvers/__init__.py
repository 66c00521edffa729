"""Fit batches of models. Arrays go in and come out: there are no names and no pandas here."""
