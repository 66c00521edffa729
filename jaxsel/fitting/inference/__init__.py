"""Intervals, and tests between nested models."""
