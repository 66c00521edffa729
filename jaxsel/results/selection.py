"""A ranked set of models, however they were found."""

from __future__ import annotations

import operator
from abc import abstractmethod
from collections.abc import Hashable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxsel.errors import JaxselError, check_choice, check_count, check_number
from jaxsel.output import text
from jaxsel.results.average import Average
from jaxsel.results.model import Model
from jaxsel.results.outputs import SelectionOutputs
from jaxsel.results.resampling import PostSelectionMixin
from jaxsel.search.accumulator import Ranking
from jaxsel.search.cross_validation.folds import CV
from jaxsel.search.cross_validation.validation import CVCriterion, compute_one_se_limit, describe_criterion
from jaxsel.search.ranked import RankedModels, count_models_within, find_uninformative_models
from jaxsel.solvers.fits import Status

if TYPE_CHECKING:
    from jaxsel.analysis.resampling.selectors import Selector

MAX_TABLE_ROWS = 5_000_000
_RANKING_GROWTH_FACTOR = 20  # for a subset that extends past the table
_MIN_EXTENDED_ROWS = 10_000


class Selection(SelectionOutputs, PostSelectionMixin, text.Printable):
    """Models ranked by a criterion. Weights, importance and averages cover all of them, not only the table's rows.

    Attributes:
        n_obs: The number of rows that every model was fitted to.
        n_dropped: The number of rows left out for missing values.
        n_models: The number of models fitted.
        criterion: The criterion's name.
    """

    def __init__(self, ranked: RankedModels, failed_weight_reason: str | None) -> None:
        self.n_obs = ranked.row_count
        self.n_dropped = ranked.dropped_row_count
        self.n_models = ranked.model_count
        self.criterion = ranked.criterion.name
        self._criterion = ranked.criterion
        self._labels = ranked.labels
        self._ranking = ranked.ranking
        self._log_weight = ranked.log_weight
        self._failed_weight_reason = failed_weight_reason  # why failed models rule out importance and averages
        self._origin: Selection | None = None  # the selection that this one is a subset of

    @cached_property
    def table(self) -> pd.DataFrame:
        """The best models, best first: `terms`, `df`, `loglik`, the criterion, `delta`, `weight`, `status`, extras."""
        return self._build_head(len(self))

    @cached_property
    def coefficients(self) -> pd.DataFrame:
        """One row for each row of `table`. A coefficient that a model lacks, or cannot estimate, is NaN."""
        return self._build_coefficient_table(len(self))

    @property
    def best(self) -> Model:
        return self[0]

    def __len__(self) -> int:
        return len(self._ranking.score)

    def __getitem__(self, row: Any) -> Model:
        """Return the model in this row of `table`, counted from 0."""
        if not -len(self) <= operator.index(row) < len(self):
            raise IndexError(f"The table has {len(self):,} rows, counted from 0; there is no row {row}.")
        return self._get_model(row)

    def __iter__(self) -> Iterator[Model]:
        return map(self._get_model, range(len(self)))

    def importance(self) -> pd.Series:
        """Return the summed weight of the models that have each term, largest first."""
        self._require_complete_weights("importance")
        importance = self._get_importance().clip(0, 1)
        order = np.argsort(-importance, kind="stable")
        return pd.Series(importance[order], [self._labels[term] for term in order], name="importance")

    def evidence(self) -> pd.DataFrame:
        """Return, for each row of `table`, `weight`, `cumulative_weight`, `evidence_ratio` and `uninformative`.

        The ratio is the best model's weight over this one's. A model is uninformative if it adds one term to a model
        that ranks above it: that term does not offset its penalty.
        """
        self._require_weights("evidence ratios")
        table = self._build_table(self._ranking)
        with np.errstate(over="ignore"):
            evidence_ratio = np.exp(table["delta"] / 2)
        return table[["terms", "weight"]].assign(
            cumulative_weight=table["weight"].cumsum(),
            evidence_ratio=evidence_ratio,
            uninformative=find_uninformative_models(table["terms"], map(self._get_class_key, range(len(table)))),
        )

    def best_by_size(self) -> pd.DataFrame:
        """Return the best of all models with each number of terms, as rows like `table`'s, indexed by that number."""
        table = self._build_best_by_size()
        return table.set_axis(pd.Index(table["terms"].map(len), name="size")).sort_index()

    def one_standard_error(self) -> Model:
        """Return the model with the fewest terms whose CV error is within one standard error of the least."""
        limit = compute_one_se_limit(self._criterion, self.best._fitted)
        if len(self) < self.n_models and self._ranking.score[-1] <= limit:
            return self._find_smallest_model_within(limit)
        term_counts = (self._ranking.term_indices >= 0).sum(1)
        return self[int(np.argmin(np.where(self._ranking.score <= limit, term_counts, np.inf)))]

    def average(self, weights: str = "criterion", *, cv: CV | None = None, **bootstrap: Any) -> Average:
        """Average all the models. To average fewer, take a `subset` first.

        Args:
            weights: `"criterion"` for Akaike weights. `"stacking"` finds those whose average has the least
                cross-validated loss, and `"jackknife"` the least squared error when one row is left out at a time.
                `"bootstrap"` weights each model by how often it is the best. These three are in the result's `weights`.
            cv: For stacking. By default the selection's own, or ten folds.
            bootstrap: The options of `bootstrap`, such as `replicates`.
        """
        if not isinstance(weights, str):
            raise JaxselError("`weights` takes the name of a weighting. For given weights, use `average_estimates`.")
        check_choice("weighting", weights, ["criterion", "stacking", "jackknife", "bootstrap"])
        if (cv is not None and weights != "stacking") or (bootstrap and weights != "bootstrap"):
            raise JaxselError(f"{weights} weights take no `{next(iter(bootstrap), 'cv')}`.")
        if weights == "criterion":
            self._require_complete_weights("average")
            return self._average_by_criterion()

        from jaxsel.analysis.resampling.weights import compute_bootstrap_weights, compute_stacking_weights

        selector = self._create_selector()
        if weights == "bootstrap":
            models, model_weights = compute_bootstrap_weights(selector, **bootstrap)
        elif weights == "jackknife":
            models, model_weights = compute_stacking_weights(selector, CV("loo", loss="squared"))
        else:
            default_scheme = self._criterion.validator.scheme if isinstance(self._criterion, CVCriterion) else None
            models, model_weights = compute_stacking_weights(selector, cv or default_scheme)
        average = self._average_with_weights(models, model_weights, weights)
        average.weights = self._build_weight_table(selector, models, model_weights)
        return average

    def subset(self, *, delta: float | None = None, weight: float | None = None, top: int | None = None) -> "Selection":
        """Return the best models, with their weights renormalised. Several limits give the smallest of their sets.

        Args:
            delta: The models within this distance of the best one's criterion.
            weight: The fewest models whose weights add up to at least this.
            top: This many models.
        """
        if delta is weight is top is None:
            raise JaxselError("`subset` needs `delta`, `weight` or `top`.")
        if weight is not None:
            self._require_complete_weights("weight set")
        delta = np.inf if delta is None else delta
        weight = 1 if weight is None else weight
        top = self.n_models if top is None else top
        check_number("delta", delta, 0, np.inf)
        check_number("weight", weight, 0, 1)
        check_count("top", top, 1)
        subset = self._restrict_to(self._rank_models_within(delta, weight, top))
        subset._origin = self._origin or self
        subset._failed_weight_reason = self._failed_weight_reason
        return subset

    def to_frame(self) -> pd.DataFrame:
        """Return `table` and `coefficients` side by side, with each model's terms as text."""
        terms = self.table["terms"].map(text.join_terms)
        coefficients = text.rename_colliding_columns(self.coefficients, self.table)
        return pd.concat([terms, coefficients, self.table.drop(columns="terms")], axis=1)

    @abstractmethod
    def _get_model(self, row: int) -> Model:
        """Return the model in `row` of `table`."""

    @abstractmethod
    def _build_head(self, row_count: int) -> pd.DataFrame:
        """Return the first `row_count` rows of `table`."""

    @abstractmethod
    def _build_coefficient_table(self, row_count: int) -> pd.DataFrame:
        """Return the first `row_count` rows of `coefficients`."""

    @abstractmethod
    def _get_importance(self) -> np.ndarray:
        """Return the summed weight of each term, in the order of `_labels`."""

    @abstractmethod
    def _average_by_criterion(self) -> Average:
        """Return the average of all models under the criterion's weights."""

    @abstractmethod
    def _restrict_to(self, ranking: Ranking) -> "Selection":
        """Return the selection of the best models, which `ranking` lists."""

    @abstractmethod
    def _average_with_weights(
        self, models: list[tuple[int, np.ndarray]], weights: np.ndarray, weighting: str
    ) -> Average:
        """Average `models` by `weights`. Each is the index of one of the selector's problems, and its terms."""

    def _create_original_selector(self) -> Selector:
        return (self._origin or self)._create_selector()

    def _get_model_names(self) -> list[str]:
        return []

    def _get_original_model_names(self) -> list[str]:
        return (self._origin or self)._get_model_names()

    def _find_smallest_model_within(self, limit: float) -> Model:
        """Return the smallest of all models that score at most `limit`, for a table that holds only some."""
        raise NotImplementedError

    def _extend_ranking(self, keep: int) -> Ranking:
        """Return the ranking of the best `keep` models, which may extend past the table."""
        return self._ranking

    def _get_class_key(self, row: int) -> Hashable:
        """Return a key for the model in `row` that distinguishes models with the same terms."""
        return None

    def _build_best_by_size(self) -> pd.DataFrame:
        table = self._build_head(len(self))
        return table[~table["terms"].map(len).duplicated()]

    def _require_weights(self, quantity: str) -> None:
        if np.isnan(self._log_weight):
            raise JaxselError(
                f"{self.criterion} is not on the likelihood's scale, so it gives no model weights and no {quantity}. "
                "Rank the models by AICc, AIC or BIC, or use average(weights='stacking'), 'jackknife' or 'bootstrap'."
            )

    def _require_complete_weights(self, quantity: str) -> None:
        self._require_weights(quantity)
        if self._failed_weight_reason:
            raise JaxselError(self._failed_weight_reason)

    def _compute_weights(self, ranking: Ranking) -> np.ndarray:
        return np.exp(-ranking.score / 2 - self._log_weight)

    def _rank_models_within(self, delta: float, weight: float, top: int) -> Ranking:
        """Return the ranking of the models within all of `delta`, `weight` and `top`."""
        ranking = self._ranking
        while True:
            count = count_models_within(ranking.score, self._compute_weights(ranking), delta, weight, top)
            # The set is complete once the ranking has a model outside it, or no further model can belong to it.
            if count < len(ranking.score) or count >= min(top, self.n_models):
                return ranking.select(slice(count))
            if count >= MAX_TABLE_ROWS:
                raise JaxselError(
                    f"This set has over {MAX_TABLE_ROWS:,} models. Narrow it, or use the whole selection."
                )
            keep = max(_RANKING_GROWTH_FACTOR * count, _MIN_EXTENDED_ROWS)
            ranking = self._extend_ranking(min(keep, top, MAX_TABLE_ROWS))

    def _build_table(self, ranking: Ranking, /, **extra_columns: Any) -> pd.DataFrame:
        """Return the rows of `table` for the models in `ranking`, followed by `extra_columns`."""
        is_filled = ranking.term_indices >= 0
        # Slicing one flat tuple is much faster than indexing the labels for each row.
        labels = tuple(np.array(self._labels, object)[ranking.term_indices[is_filled]].tolist())
        row_offsets = [0, *is_filled.sum(1).cumsum().tolist()]
        scores = np.where(ranking.score < np.inf, ranking.score, np.nan)
        columns = {
            "terms": [labels[start:stop] for start, stop in pairwise(row_offsets)],
            "df": ranking.df.copy(),
            "loglik": ranking.loglik.copy(),
            self.criterion: self._criterion.sign * scores,
            "delta": scores - scores[0],
            "weight": self._compute_weights(ranking),
            "status": np.array([status.label for status in Status], object)[ranking.status],
        }
        return pd.DataFrame(columns | extra_columns, copy=False)

    def _build_weight_table(
        self, selector: Selector, models: list[tuple[int, np.ndarray]], weights: np.ndarray
    ) -> pd.DataFrame:
        """Return the terms, `weights` and any names of `models`, by decreasing weight."""
        labels = [problem.design.formula.labels for problem in selector.problems]
        term_labels = [tuple(labels[index][term] for term in terms) for index, terms in models]
        table = pd.DataFrame({"terms": term_labels, "weight": weights})
        if names := self._get_model_names():
            table["model"] = [names[index] for index, _ in models]
        return table.sort_values("weight", ascending=False, kind="stable", ignore_index=True)

    def _format_title(self) -> str:
        title = f"{text.format_count(self.n_models, 'model')}, ranked by {self.criterion}"
        return ". ".join([title, *describe_criterion(self._criterion)])
