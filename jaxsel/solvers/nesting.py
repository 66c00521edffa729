"""Fit models whose likelihood may have several maxima, so that every search gives one value and nesting holds.

A model's fit is the best from its cold starts, which no other model affects. If a submodel is then better, the model
is restarted from that submodel's fit. The result therefore depends only on the model, and never lies below a submodel.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.design.coding import to_indices, to_mask
from jaxsel.solvers.basis import OrthonormalBasis
from jaxsel.solvers.fits import ColumnIndices, FitBatch, pad_slots, split_into_batches

MAX_SUBMODELS = 2**16  # in a search's lattice
_MAX_CACHED_MAXIMA = 2 * MAX_SUBMODELS
_LOGLIK_TOLERANCE = 1e-5  # a submodel that is better by less causes no restart

Points = Float[np.ndarray, "models parameters"]  # in coordinates that all models share
ColumnMasks = Bool[np.ndarray, "models columns"]


@runtime_checkable
class RestartableSolver(Protocol):
    """A solver that can start a model from another model's fit."""

    @property
    def restart_batch_size(self) -> int:
        """The largest number of models in one call to `fit_from`."""

    def fit_from(self, columns: ColumnIndices, starts: Points | None, compiled: bool) -> tuple[FitBatch, Points]:
        """Fit each model from its row of `starts` or, if that is None, from its cold starts. Also return its point."""


def project_points(span: OrthonormalBasis, points: Points) -> Float[np.ndarray, "models model_parameters"]:
    """Return `points` in each model's basis in `span`. Parameters that are not coefficients are unchanged."""
    coef, other_parameters = np.split(points, [span.basis.shape[1]], axis=1)
    return np.c_[(coef[:, None] @ span.basis)[:, 0], other_parameters]


def embed_points(span: OrthonormalBasis, points: Float[np.ndarray, "models model_parameters"]) -> Points:
    """Return `points`, which are in each model's basis in `span`, in the shared coordinates."""
    coef, other_parameters = np.split(points, [span.basis.shape[2]], axis=1)
    return np.c_[(coef[:, None] @ span.basis.mT)[:, 0], other_parameters]


class _Maximum(NamedTuple):
    loglik: float  # minus infinity if the fit failed
    point: Float[np.ndarray, " parameters"]


def choose_droppable_terms(
    max_submodels: int, is_secondary: Bool[np.ndarray, " terms"], searched_terms: Bool[np.ndarray, " terms"] | None
) -> Bool[np.ndarray, " terms"]:
    """Return a mask of the terms whose removal gives the submodels that each model is compared with.

    These are all terms, if they have at most `max_submodels` subsets. Otherwise they are the `searched_terms` of an
    exhaustive search, which fits their subsets anyway. Without those, they are the terms of the predictors after the
    mean's, `is_secondary`, which cause most local maxima, or none if even those have too many subsets.
    """
    if 2 ** len(is_secondary) <= max_submodels:
        return np.ones_like(is_secondary)
    if searched_terms is not None:
        return searched_terms
    if 2 ** int(is_secondary.sum()) <= max_submodels:
        return is_secondary
    return np.zeros_like(is_secondary)


class SubmodelLattice:
    """A thread-safe cache of the maxima of the models fitted so far, and of their submodels.

    Args:
        term_of_column: Each design column's term, or -1 for a column that every model has.
        margins: Entry (i, j) says that term i requires term j.
        droppable: The terms whose removal gives the submodels to compare with.
    """

    def __init__(
        self,
        term_of_column: Int[np.ndarray, " columns"],
        margins: Bool[np.ndarray, "terms terms"],
        droppable: Bool[np.ndarray, " terms"],
    ) -> None:
        self.term_of_column = term_of_column
        self.margins = margins
        self.droppable = droppable
        self._term_columns = term_of_column == np.arange(len(droppable))[:, None]
        self._maxima: dict[bytes, _Maximum] = {}  # by column mask
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple:
        """Pickle the lattice without its cache and its lock."""
        return SubmodelLattice, (self.term_of_column, self.margins, self.droppable)

    def fit(self, solver: RestartableSolver, columns: ColumnIndices, compiled: bool) -> Iterator[FitBatch]:
        """Yield the fits of the models with these `columns`, each of which `solver` starts at its cached maximum."""
        for model_indices in split_into_batches(np.arange(len(columns)), solver.restart_batch_size):
            masks = to_mask(columns[model_indices], len(self.term_of_column))
            with self._lock:
                if len(self._maxima) > _MAX_CACHED_MAXIMA:
                    self._maxima.clear()
                self._record_maxima(solver, masks, compiled)
                starts = np.array([self._maxima[mask.tobytes()].point for mask in masks])
            fits, _ = solver.fit_from(pad_slots(columns[model_indices], 0), starts, compiled)
            yield fits._replace(model_indices=model_indices)

    def _list_submodels(self, mask: Bool[np.ndarray, " columns"]) -> ColumnMasks:
        """Return the models that lack one droppable term of `mask`, and respect marginality."""
        has_term = (self._term_columns & mask).any(1)
        is_required = self.margins[has_term].any(0)
        return mask & ~self._term_columns[has_term & self.droppable & ~is_required]

    def _list_unrecorded_models(self, masks: ColumnMasks) -> list[np.ndarray]:
        """Return those of `masks`, and of their submodels at any depth, that have no cached maximum."""
        unrecorded: dict[bytes, np.ndarray] = {}
        stack = list(masks)
        while stack:
            mask = stack.pop()
            key = mask.tobytes()
            if key not in self._maxima and key not in unrecorded:
                unrecorded[key] = mask
                stack.extend(self._list_submodels(mask))
        return list(unrecorded.values())

    def _record_maxima(self, solver: RestartableSolver, masks: ColumnMasks, compiled: bool) -> None:
        """Record the maximum of each of `masks` and of all their submodels, from the smallest model up."""
        unrecorded = np.array(self._list_unrecorded_models(masks))
        if not len(unrecorded):
            return
        unrecorded = unrecorded[np.argsort(unrecorded.sum(1), kind="stable")]
        cold_maxima = _find_maxima(solver, unrecorded, None, compiled)
        sizes = unrecorded.sum(1)
        for size in np.unique(sizes):
            indices = np.flatnonzero(sizes == size)
            maxima = [cold_maxima[index] for index in indices]
            self._restart_from_submodels(solver, unrecorded[indices], maxima, compiled)

    def _restart_from_submodels(
        self, solver: RestartableSolver, masks: ColumnMasks, maxima: list[_Maximum], compiled: bool
    ) -> None:
        """Record the `maxima` of `masks`, after restarting those below a submodel. Every submodel must be recorded."""
        restart_indices = []
        starts = []
        for index, mask in enumerate(masks):
            submodel_maxima = (self._maxima[submodel.tobytes()] for submodel in self._list_submodels(mask))
            best = max(submodel_maxima, key=lambda maximum: maximum.loglik, default=maxima[index])
            if best.loglik > maxima[index].loglik + _LOGLIK_TOLERANCE:
                restart_indices.append(index)
                starts.append(best.point)
        if restart_indices:
            restarted_maxima = _find_maxima(solver, masks[restart_indices], np.array(starts), compiled)
            for index, maximum in zip(restart_indices, restarted_maxima):
                maxima[index] = maximum
        self._maxima.update((mask.tobytes(), maximum) for mask, maximum in zip(masks, maxima))


def _find_maxima(
    solver: RestartableSolver, masks: ColumnMasks, starts: Points | None, compiled: bool
) -> list[_Maximum]:
    """Return the maximum that `solver` reaches for each of `masks`, from `starts` or else from its cold starts."""
    maxima: list[_Maximum] = []
    for indices in split_into_batches(np.arange(len(masks)), solver.restart_batch_size):
        columns = pad_slots(to_indices(masks[indices]), 0)
        fits, points = solver.fit_from(columns, None if starts is None else starts[indices], compiled)
        points[np.isnan(fits.loglik)] = np.nan  # so that a later fit from this point fails at once
        logliks = np.nan_to_num(fits.loglik, nan=-np.inf)
        maxima += (_Maximum(loglik=loglik, point=point) for loglik, point in zip(logliks, points))
    return maxima
