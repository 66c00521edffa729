"""The best models seen so far, and a local search that improves on them."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float

from jaxsel.search.accumulator import EACH_SIZE, select_best_indices
from jaxsel.search.local.context import SearchContext
from jaxsel.search.local.fitter import Fitter
from jaxsel.search.local.moves import Moves, TermMasks

# Limits on the models whose neighbours are scored between two checks of the timeout.
_MAX_MODELS_PER_STEP = 64
_MAX_ENTRIES_PER_STEP = 2**20  # of their Gram matrices

# Pending models are merged once they number 1/16 of the sorted ones, so the amortised cost per model is constant.
_SORTED_PER_PENDING = 16
_MAX_EAGER_SORT_SIZE = 1000  # a list this short is sorted after every addition

_INTEGER_KEY_BYTES = 8


def compute_model_keys(models: TermMasks) -> np.ndarray:
    """Return one sortable key for each of `models`: an integer if it fits, because those sort faster, or bytes."""
    byte_count = -(-models.shape[1] // 8)
    key_size = max(byte_count, _INTEGER_KEY_BYTES)
    key_bytes = np.zeros((len(models), key_size), np.uint8)
    key_bytes[:, :byte_count] = np.packbits(models, axis=1)
    return key_bytes.view("<u8" if key_size == _INTEGER_KEY_BYTES else f"V{key_size}")[:, 0]


class TopModels:
    """The best `keep` distinct models, or the best of each size if `keep` is EACH_SIZE.

    `cutoffs` has, for each number of terms, the score that a model must be below to enter.
    """

    def __init__(self, keep: int, term_count: int) -> None:
        self.keep = keep
        self.cutoffs = np.full(term_count + 1, np.inf)
        self.models = np.zeros((0, term_count), bool)
        self.scores = np.zeros(0)
        self._pending_models: list[TermMasks] = []
        self._pending_scores: list[np.ndarray] = []
        self._explored_keys: set[int | bytes] = set()

    def add(self, models: Bool[np.ndarray, "models terms"], scores: Float[np.ndarray, " models"]) -> None:
        """Offer `models` with `scores`. They may not appear in `self.models` before the next `flush`."""
        is_better = scores < self.cutoffs[models.sum(1)]
        if not is_better.any():
            return
        self._pending_models.append(models[is_better])
        self._pending_scores.append(scores[is_better])
        pending_count = sum(map(len, self._pending_scores))
        if _SORTED_PER_PENDING * pending_count > len(self.scores) - _MAX_EAGER_SORT_SIZE:
            self.flush()

    def flush(self) -> None:
        """Merge the pending models into `models` and `scores`, best first, and update `cutoffs`."""
        if not self._pending_scores:
            return
        models = np.concatenate([self.models, *self._pending_models])
        scores = np.concatenate([self.scores, *self._pending_scores])
        self._pending_models.clear()
        self._pending_scores.clear()

        sizes = models.sum(1)
        _, indices = np.unique(compute_model_keys(models), return_index=True)
        indices = indices[select_best_indices(scores[indices], sizes[indices] if self.keep == EACH_SIZE else self.keep)]
        indices = indices[np.argsort(scores[indices], kind="stable")]
        self.models = models[indices]
        self.scores = scores[indices]
        if self.keep == EACH_SIZE:
            self.cutoffs[sizes[indices]] = self.scores
        elif len(indices) == self.keep:
            self.cutoffs[:] = self.scores[-1]

    def run_local_search(self, moves: Moves, fitter: Fitter, context: SearchContext, explored_count: int) -> None:
        """Add neighbours under `moves` until the best `explored_count` models have all been explored, or timeout."""
        entries_per_model = (len(fitter.problem.design.coding.names) + 1) ** 2
        models_per_step = min(_MAX_MODELS_PER_STEP, _MAX_ENTRIES_PER_STEP // entries_per_model + 1)
        while not context.is_timed_out:
            self.flush()
            keys = compute_model_keys(self.models[:explored_count]).tolist()
            indices = [index for index, key in enumerate(keys) if key not in self._explored_keys][:models_per_step]
            if not indices:
                return
            if indices[0] == 0 and self.keep != EACH_SIZE:
                indices = [0]  # the best model's neighbours may displace the others
            self._explored_keys.update(keys[index] for index in indices)
            neighbors, scores = fitter.score_neighbors(self.models[indices], moves.list_moves, context)
            self.add(neighbors, scores)
