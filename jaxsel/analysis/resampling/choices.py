"""The records in which a selector returns the models that it chose."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxsel.design.coding import TermIndices
from jaxsel.fitting.problem import Problem
from jaxsel.solvers.fits import FitBatch


class Choice(NamedTuple):
    """Chosen models of one of a selector's problems.

    Attributes:
        problem_index: The index of that problem in `Selector.problems`.
        problem: The replicate of it in whose scaling `fits` are.
        term_indices: Each model's terms.
        fits: Each model's fit to its replicate.
        weight: Each model's share in the predictions of its replicate.
    """

    problem_index: int
    problem: Problem
    term_indices: TermIndices
    fits: FitBatch
    weight: Float[np.ndarray, " models"]


class BatchChoice(NamedTuple):
    """The best model of each of the replicates at `replicate_indices` of a batch."""

    replicate_indices: Int[np.ndarray, " models"]
    choice: Choice


def create_batch_choice(
    problem: Problem, replicate_indices: Int[np.ndarray, " models"], term_indices: TermIndices, fits: FitBatch
) -> BatchChoice:
    """Return the choice of one of `term_indices` in each of `replicate_indices`, by a selector of only `problem`."""
    choice = Choice(
        problem_index=0, problem=problem, term_indices=term_indices, fits=fits, weight=np.ones(len(term_indices))
    )
    return BatchChoice(replicate_indices=replicate_indices, choice=choice)
