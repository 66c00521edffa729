"""The mean square error of a strategy's predicted means, against the true ones."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from jaxsel.design.design import Design
from jaxsel.fitting.problem import Problem
from jaxsel.fitting.replicates.divergence import Divergence
from jaxsel.fitting.replicates.predictors import ReplicatePredictors, compute_linear_predictor, compute_mean
from jaxsel.solvers.fits import ParameterEstimates


@dataclass(frozen=True)
class PredictionScorer:
    """Scores predictions at a replicate's test rows: the problem's rows or, with a generator, its `test_designs` entry.

    Generated test rows differ between replicates. Shared ones would add an error that the variance over the
    replicates does not show.
    """

    problem: Problem
    true_coefficients: Float[np.ndarray, " columns"]
    test_designs: Mapping[int, Design] | None

    def get_test_design(self, replicate: int) -> Design:
        return self.problem.design if self.test_designs is None else self.test_designs[replicate]

    def predict_means(
        self,
        replicate: int,
        replicate_problem: Problem,
        estimates: ParameterEstimates,
        divergences: dict[int, Divergence],
    ) -> Float[np.ndarray, "models rows"]:
        """Return the means at the test rows of `replicate`, from the `estimates` of models of `replicate_problem`.

        A model that has an entry in `divergences` predicts its limit.
        """
        design = self.get_test_design(replicate)
        model_count = len(estimates.coef)
        # A strategy predicts even where its rows leave a coefficient aliased, and is scored on that prediction.
        is_unseen = np.zeros((model_count, replicate_problem.column_count), bool)
        has_diverged = np.ones(model_count, bool)
        divergences_without_aliasing = {
            index: divergence._replace(aliased_basis=divergence.aliased_basis[:, :0])
            for index, divergence in divergences.items()
        }
        predictors = ReplicatePredictors(replicate_problem.scaling, estimates, is_unseen, has_diverged)
        eta = predictors.compute_limits(design.x, design.offset, divergences_without_aliasing, "response")
        return compute_mean(replicate_problem, eta)

    @np.errstate(over="ignore")
    def compute_error(self, replicate: int, mean: Float[np.ndarray, " rows"]) -> float:
        """Return the mean square error of `mean`, which was predicted at the test rows of `replicate`."""
        design = self.get_test_design(replicate)
        true_eta = compute_linear_predictor(self.problem.scaling, self.true_coefficients, design.x, design.offset)
        return float(np.mean((mean - compute_mean(self.problem, true_eta)) ** 2))

    def compute_linear_errors(
        self, replicates: Int[np.ndarray, " models"], coef: Float[np.ndarray, "models columns"]
    ) -> Float[np.ndarray, " models"]:
        """Return `compute_error` of one linear model in each of `replicates`. `coef` is in the problem's scaling."""
        vectors = np.c_[coef, -np.ones(len(coef))]
        if self.test_designs is None:
            return ((vectors @ self._augmented_triangle.T) ** 2).sum(1)
        test_matrices = [self.test_designs[replicate].x for replicate in replicates.tolist()]
        row_counts = [len(x) for x in test_matrices]
        model_of_row = np.repeat(np.arange(len(test_matrices)), row_counts)
        errors = np.einsum("rk,rk->r", self._augment_design(np.vstack(test_matrices)), vectors[model_of_row])
        return np.bincount(model_of_row, errors**2) / row_counts

    def _augment_design(self, x: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, "rows columns+1"]:
        """Return `x` standardised, with the true predictor last. Its product with (coef, -1) is each row's error."""
        scaling = self.problem.scaling
        return np.c_[scaling.standardize(x), x @ self.true_coefficients - scaling.response_shift]

    @cached_property
    def _augmented_triangle(self) -> Float[np.ndarray, "short augmented"]:
        """A triangle R for which |R v|² is the mean square of the augmented design's product with v."""
        augmented = self._augment_design(self.problem.design.x)
        return np.asarray(np.linalg.qr(augmented, mode="r")) / np.sqrt(len(augmented))
