"""What all the strategies of a study share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np
from jaxtyping import Bool, Float

from jaxsel.analysis.simulation.prediction_error import PredictionScorer
from jaxsel.design.design import Design
from jaxsel.fitting.problem import Problem
from jaxsel.search.candidates.constraints import Constraints


@dataclass(frozen=True)
class SimulationConfig:
    """The global model, the constraints on selection, and the truth that strategies are measured against.

    Attributes:
        problem: The global model, with a placeholder for its response.
        constraints: On the models that a strategy may choose.
        level: The confidence level of the intervals.
        true_coefficients: In the data's units, or None for measured responses.
        test_designs: By replicate index, the rows at which predictions are scored. None means the problem's rows.
    """

    problem: Problem
    constraints: Constraints
    level: float
    true_coefficients: Float[np.ndarray, " columns"] | None = None
    test_designs: Mapping[int, Design] | None = None

    @cached_property
    def scorer(self) -> PredictionScorer | None:
        """What computes prediction errors, or None if the truth is unknown."""
        if self.true_coefficients is None:
            return None
        return PredictionScorer(self.problem, self.true_coefficients, self.test_designs)

    @property
    def has_truth(self) -> bool:
        return self.true_coefficients is not None

    @property
    def is_active_term(self) -> Bool[np.ndarray, " terms"]:
        """Which terms have a non-zero true coefficient."""
        assert self.true_coefficients is not None
        active_terms = self.problem.design.coding.term_of_column[self.true_coefficients != 0]
        return np.isin(np.arange(self.problem.term_count), active_terms)

    @property
    def is_true_model_term(self) -> Bool[np.ndarray, " terms"]:
        """The terms of the true model: the active ones, those that they require, and the fixed ones."""
        return self.constraints.requires[self.is_active_term].any(0) | self.constraints.is_fixed

    @property
    def scores_nonlinear_means(self) -> bool:
        """Whether an average's prediction error needs each of its models, and not only their averaged coefficients."""
        return self.has_truth and (not self.problem.link.is_identity or self.problem.has_secondary_predictors)

    @property
    def normal_critical_value(self) -> float:
        """The half-width of a normal interval, in standard errors."""
        return NormalDist().inv_cdf((1 + self.level) / 2)

    def compute_critical_values(self, df: np.ndarray) -> Float[np.ndarray, " intervals"]:
        """Return the half-width, in standard errors, of the t interval with each of `df`."""
        if (df == np.inf).all():
            return np.full(len(df), self.normal_critical_value)
        from scipy.special import stdtrit

        distinct_df, inverse_indices = np.unique(df, return_inverse=True)
        return stdtrit(distinct_df, (1 + self.level) / 2)[inverse_indices]
