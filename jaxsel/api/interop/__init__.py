"""Bridges to other Python libraries."""
