"""The reduction of a bootstrap's replicates to predictions with percentile bands."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxsel.analysis.resampling.bootstrap import SelectedModels
from jaxsel.analysis.resampling.bootstrap_summary import BootstrapReplicates
from jaxsel.analysis.resampling.percentiles import ReplicateSummary, compute_replicate_mean, summarize_replicates
from jaxsel.design.design import PredictionRows
from jaxsel.fitting.replicates.divergence import ReplicateAverages
from jaxsel.fitting.replicates.predictors import compute_mean
from jaxsel.fitting.replicates.responses import compute_matrix_root, sample_at_predictors
from jaxsel.fitting.replicates.rows import RowIndices
from jaxsel.runtime.seeds import create_generator
from jaxsel.solvers.likelihood import Outcome

_MAX_BATCH_ENTRIES = 2**22  # replicates times rows


def tabulate_predictions(
    replicates: BootstrapReplicates, newdata: Any, *, scale: str, draws_observations: bool, level: float, seed: int
) -> pd.DataFrame:
    """Return the summary at `level` of the predictions of `replicates` on `scale`, at `newdata` or the fitted rows.

    With `draws_observations`, `se` and the band are those of one new observation from each replicate, drawn with
    `seed`. A row that some problem cannot encode is NaN.
    """
    encoded_rows = [
        problem.design.encode_rows(newdata, replicates.list_selected_terms(index), slopes=draws_observations)
        for index, problem in enumerate(replicates.problems)
    ]
    predictor = _BootstrapPredictor(
        replicates=replicates,
        encoded_rows=encoded_rows,
        scale=scale,
        draws_observations=draws_observations,
        is_fitted_data=newdata is None,
        rng=create_generator(seed, "observations"),
    )
    is_complete = np.all([rows.is_complete for rows in encoded_rows], axis=0)
    complete_indices = [np.flatnonzero(is_complete[rows.is_complete]) for rows in encoded_rows]
    batch_size = max(_MAX_BATCH_ENTRIES // replicates.replicate_count, 1)
    tables = []
    for start in range(0, max(is_complete.sum(), 1), batch_size):
        summary = predictor.summarize([indices[start : start + batch_size] for indices in complete_indices], level)
        tables.append(pd.DataFrame(summary._asdict()))
    table = pd.concat(tables).set_axis(np.flatnonzero(is_complete))
    return table.reindex(range(len(is_complete))).set_axis(encoded_rows[0].index.copy())


@dataclass(frozen=True)
class _BootstrapPredictor:
    """Predicts from `replicates` at `encoded_rows`, which hold the same data encoded for each of its problems."""

    replicates: BootstrapReplicates
    encoded_rows: list[PredictionRows]
    scale: str
    draws_observations: bool
    is_fitted_data: bool  # if so, an observation has its row's weight and trials
    rng: np.random.Generator

    def summarize(self, row_indices: list[RowIndices], level: float) -> ReplicateSummary:
        """Return the summary at `level` of the rows at `row_indices` of each of `encoded_rows`."""
        replicate_count = self.replicates.replicate_count
        row_count = len(row_indices[0])
        averages = ReplicateAverages(replicate_count, row_count)
        observations = np.zeros((replicate_count, row_count))
        uniform_draws = self.rng.random(replicate_count)
        for models in self.replicates.selections:
            problem = self.replicates.problems[models.problem_index]
            encoded = self.encoded_rows[models.problem_index]
            rows = row_indices[models.problem_index]
            eta = models.predictors.compute_limits(
                encoded.x[rows], encoded.offset[rows], models.divergences, self.scale
            )
            predictions = eta if self.scale == "link" else compute_mean(problem, eta)
            averages.add(models.replicate_indices, models.weight, predictions)
            if self.draws_observations:
                sampled = _sample_model_indices(models, uniform_draws)
                observations[models.replicate_indices[sampled]] = self._draw_observations(models, eta, rows)[sampled]

        replicate_predictions = averages.compute()
        if not self.draws_observations:
            return summarize_replicates(replicate_predictions, level)
        summary = summarize_replicates(observations, level)
        return summary._replace(estimate=compute_replicate_mean(replicate_predictions))

    def _draw_observations(
        self, models: SelectedModels, fixed_eta: Float[np.ndarray, "predictors models rows"], rows: RowIndices
    ) -> Float[np.ndarray, "models rows"]:
        """Draw an observation in new groups from each of `models` at `rows`. Where its mean is not finite, use that."""
        problem = self.replicates.problems[models.problem_index]
        eta = fixed_eta.copy()
        for grouped_rows, covariance in zip(self.encoded_rows[models.problem_index].random, models.covariances):
            effect_sd = np.linalg.norm(grouped_rows.z[rows] @ compute_matrix_root(covariance), axis=2)
            eta[0] += effect_sd * self.rng.standard_normal(eta.shape[1:])
        ones = np.ones(len(rows))
        template = problem.outcome.select(rows) if self.is_fitted_data else Outcome(y=ones, weights=ones, trials=ones)

        mean = compute_mean(problem, eta)
        is_finite = np.isfinite(mean)
        placeholder = problem.link.apply(np.array(problem.outcome.y.mean()))
        valid_eta = np.where(is_finite, eta, placeholder)
        outcome = sample_at_predictors(problem, valid_eta, models.predictors.estimates.dispersion, template, self.rng)
        return np.where(is_finite, outcome.y, mean)


def _sample_model_indices(
    models: SelectedModels, uniform_draws: Float[np.ndarray, " replicates"]
) -> Int[np.ndarray, " sampled"]:
    """Return the indices of the `models` whose interval of cumulative weight contains their replicate's draw.

    A replicate's models may be in several records, so this subtracts their weights from `uniform_draws` in place.
    """
    order = np.argsort(models.replicate_indices, kind="stable")
    replicate_indices = models.replicate_indices[order]
    weight = models.weight[order]
    preceding_weight = np.cumsum(weight) - weight
    first_of_replicate = np.searchsorted(replicate_indices, replicate_indices)
    interval_starts = preceding_weight - preceding_weight[first_of_replicate]
    positions = uniform_draws[replicate_indices] - interval_starts
    np.subtract.at(uniform_draws, replicate_indices, weight)
    return order[(positions >= 0) & (positions < weight)]
