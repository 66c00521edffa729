"""A record of the models that a solver could not fit."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool

from jaxsel.design.coding import to_mask
from jaxsel.solvers.fits import FitBatch, Status

MAX_RECORDED_FAILURES = 10_000


class FailureLog:
    """The columns and degrees of freedom of each distinct failed model, up to `MAX_RECORDED_FAILURES`."""

    def __init__(self) -> None:
        self._df_by_mask: dict[bytes, int] = {}

    def __len__(self) -> int:
        return len(self._df_by_mask)

    def update(self, other: "FailureLog") -> None:
        """Add the failures of `other`, unless this log is full."""
        if len(self) < MAX_RECORDED_FAILURES:
            self._df_by_mask.update(other._df_by_mask)

    def record(self, fits: FitBatch, column_count: int) -> None:
        """Add the failed models of `fits`, whose design has `column_count` columns, unless this log is full."""
        has_failed = fits.status == Status.FAILED
        if has_failed.any() and len(self) < MAX_RECORDED_FAILURES:
            masks = to_mask(fits.estimates.columns[has_failed], column_count)
            self._df_by_mask.update(zip((mask.tobytes() for mask in masks), fits.df[has_failed].tolist()))

    @property
    def masks(self) -> Bool[np.ndarray, "models columns"]:
        """The columns of each failed model."""
        if not self._df_by_mask:
            return np.zeros((0, 0), bool)
        return np.array([np.frombuffer(key, bool) for key in self._df_by_mask])

    @property
    def df(self) -> np.ndarray:
        """The degrees of freedom of each failed model."""
        return np.array(list(self._df_by_mask.values()))
