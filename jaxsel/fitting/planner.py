"""The decision whether a job runs on NumPy or is compiled by JAX."""

from __future__ import annotations

COMPILE_ABOVE = 1.0  # seconds of NumPy on one core, which is about what importing JAX and compiling take


def should_compile(numpy_seconds: float) -> bool:
    """Return whether to compile a job that would take `numpy_seconds` on one core with NumPy."""
    return numpy_seconds > COMPILE_ABOVE
