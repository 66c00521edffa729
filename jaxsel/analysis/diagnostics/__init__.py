"""Tests of a model's terms, and checks of one model against its data."""
