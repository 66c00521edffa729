"""The output of the chains, stored in bounded memory, and the estimates computed from it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxsel.search.accumulator import EACH_SIZE
from jaxsel.search.local.moves import TermMasks
from jaxsel.search.local.top_models import TopModels, compute_model_keys
from jaxsel.search.sample.chains import UNRANKED_SCORE, Chains

MIN_SWEEPS = 20
_MAX_RHAT = 1.05
_MAX_DRIFT = 4.0  # standard errors
_WARM_UP_FRACTION = 0.2  # of the sweeps, which is discarded
_MIN_SWEEPS_PER_ROUND = 4
_ROUND_LENGTH_DIVISOR = 5  # a round has this fraction (1/5) of the sweeps so far, so that there are few rounds
_MAX_DRAWS_PER_CHAIN = 512
_MAX_PENDING_ENTRIES = 2**22  # of the term masks in `Chains.visits`
_MIN_RECAPTURE_COUNT = 10
_VARIANCE_OFFSET = 0.01  # keeps R-hat stable for a term that is almost always present, or absent


class Importance(NamedTuple):
    """Each term's estimated importance. Errors come from independent chains, so they allow for autocorrelation."""

    mean: Float[np.ndarray, " terms"]
    error: Float[np.ndarray, " terms"]
    rhat: Float[np.ndarray, " terms"]
    drift: Float[np.ndarray, " terms"]  # from the first half of the run to the second, in standard errors

    @property
    def agrees(self) -> bool:
        """Whether every term's R-hat is within its limit."""
        return bool((self.rhat <= _MAX_RHAT).all())

    @property
    def is_mixed(self) -> bool:
        """Whether every term's R-hat and drift are within their limits."""
        return self.agrees and bool((np.abs(self.drift) <= _MAX_DRIFT).all())


class _Round(NamedTuple):
    first_sweep: int
    sweep_count: int
    probability_sums: Float[np.ndarray, "chains terms"]  # over its sweeps


class ChainRecord:
    """The thinned draws, the inclusion probabilities and the best `keep` models of some chains.

    `best_by_parity` has the best models of the even and of the odd chains apart, for `estimate_log_weight`.
    """

    def __init__(self, keep: int, term_count: int) -> None:
        self.best_by_parity = [TopModels(keep, term_count), TopModels(keep, term_count)]
        self.best_by_size = TopModels(EACH_SIZE, term_count)
        self.sweep_count = 0
        self._thinning_interval = 1
        self._rounds: list[_Round] = []
        self._draws_by_sweep: dict[int, TermMasks] = {}

    @property
    def draws(self) -> Bool[np.ndarray, "draws chains terms"]:
        return np.array(list(self._draws_by_sweep.values()))

    def run_round(self, chains: Chains) -> None:
        """Advance `chains` by one round of sweeps, or until timeout, and discard the warm-up."""
        first_sweep = self.sweep_count
        probability_sums = np.zeros(chains.models.shape)
        for _ in range(max(first_sweep // _ROUND_LENGTH_DIVISOR, _MIN_SWEEPS_PER_ROUND)):
            probabilities = chains.run_sweep()
            if probabilities is None:
                break
            probability_sums += probabilities
            self._record_sweep(chains.models)
            if sum(visits.models.size for visits in chains.visits) > _MAX_PENDING_ENTRIES:
                self.collect_visits(chains)
        if self.sweep_count == first_sweep:
            return

        warm_up_end = int(_WARM_UP_FRACTION * self.sweep_count)
        self._rounds = [earlier for earlier in self._rounds if earlier.first_sweep >= warm_up_end]
        self._rounds.append(
            _Round(
                first_sweep=first_sweep, sweep_count=self.sweep_count - first_sweep, probability_sums=probability_sums
            )
        )
        first_kept = self._rounds[0].first_sweep
        self._draws_by_sweep = {sweep: draw for sweep, draw in self._draws_by_sweep.items() if sweep >= first_kept}

    def collect_visits(self, chains: Chains) -> None:
        """Move `chains.visits` into the lists of best models."""
        if not chains.visits:
            return
        models, scores, chain_indices = map(np.concatenate, zip(*chains.visits))
        chains.visits.clear()
        scores[scores >= UNRANKED_SCORE] = np.inf
        self.best_by_size.add(models, scores)
        for parity, top_models in enumerate(self.best_by_parity):
            has_parity = chain_indices % 2 == parity
            top_models.add(models[has_parity], scores[has_parity])

    def estimate_importance(self, is_movable: Bool[np.ndarray, " terms"]) -> Importance:
        """Return the importance and its diagnostics. Terms that are not `is_movable` have no Monte Carlo error."""
        rounds = self._rounds
        middle_sweep = (rounds[0].first_sweep + self.sweep_count) / 2
        early_count = sum(round_.first_sweep < middle_sweep for round_ in rounds)
        split = max(min(early_count, len(rounds) - 1), 1)
        chain_means = _average_rounds(rounds)
        first_half = _average_rounds(rounds[:split])
        second_half = _average_rounds(rounds[split:] or rounds)

        # Models that no chain has visited could still have the weight of one draw.
        draw_weight = 1 / (len(chain_means) * sum(round_.sweep_count for round_ in rounds))
        half_means = np.concatenate([first_half, second_half])
        within_variance = (half_means * (1 - half_means)).mean(0) + _VARIANCE_OFFSET
        change = second_half - first_half
        return Importance(
            mean=chain_means.mean(0),
            error=np.hypot(compute_standard_error(chain_means), draw_weight * is_movable),
            rhat=np.sqrt(1 + half_means.var(0, ddof=1) / within_variance),
            drift=change.mean(0) / np.hypot(compute_standard_error(change), draw_weight),
        )

    def estimate_log_weight(self) -> tuple[float, float]:
        """Return the log of the total weight of all models and its standard error, by capture-recapture.

        The best models of one half of the chains have a known weight, and the other half's draws estimate its
        fraction of the total. Both results are infinite if there are too few recaptures.
        """
        draws = self.draws
        recaptures = []  # for each half, a (draws, chains) mask
        log_weights = []
        for parity, top_models in enumerate(self.best_by_parity):
            top_models.flush()
            other_draws = draws[:, 1 - parity :: 2]
            keys = compute_model_keys(other_draws.reshape(len(draws) * other_draws.shape[1], -1))
            recaptures.append(np.isin(keys, compute_model_keys(top_models.models)).reshape(len(draws), -1))
            log_weights.append(np.logaddexp.reduce(-top_models.scores / 2))
        if sum(mask.sum() for mask in recaptures) < _MIN_RECAPTURE_COUNT:
            return np.inf, np.inf

        fractions = np.concatenate([mask.mean(0) for mask in recaptures])
        deviations = np.concatenate([mask.mean(0) - mask.mean() for mask in recaptures])
        draw_weight = 1 / (len(draws) * len(fractions))
        error = np.hypot(compute_standard_error(deviations), draw_weight)
        log_weight = np.logaddexp(*log_weights) - np.log(2 * fractions.mean())
        return float(log_weight), float(error / fractions.mean())

    def _record_sweep(self, models: TermMasks) -> None:
        if self.sweep_count % self._thinning_interval == 0:
            self._draws_by_sweep[self.sweep_count] = models.copy()
        self.sweep_count += 1
        if len(self._draws_by_sweep) > _MAX_DRAWS_PER_CHAIN:
            self._thinning_interval *= 2
            self._draws_by_sweep = {
                sweep: draw for sweep, draw in self._draws_by_sweep.items() if sweep % self._thinning_interval == 0
            }


def compute_standard_error(chain_means: np.ndarray) -> np.ndarray | np.floating:
    """Return the standard error of the mean of `chain_means` over their first axis."""
    return chain_means.std(0, ddof=1) / np.sqrt(len(chain_means))


def _average_rounds(rounds: list[_Round]) -> Float[np.ndarray, "chains terms"]:
    sweep_count = sum(round_.sweep_count for round_ in rounds)
    return np.sum([round_.probability_sums for round_ in rounds], axis=0) / sweep_count
