"""The sampler's random blocks of terms, and its proposals that switch several terms at once.

Such proposals connect models between which all single switches pass through poor or inadmissible ones. Each function
draws one proposal for each of `models`, among the block's `terms`.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxsel.search.local.moves import Moves, TermMasks

_BASE_SWAP_WEIGHT = 0.01  # of swapping unrelated terms, where that of identical terms is 1
_GROUPING_PROBABILITY = 0.75  # that a similar term is listed next to a term when blocks are drawn
_MEAN_FLIP_COUNT_RANGE = (0.5, 3)
_REQUIRED_FLIP_PROBABILITY = 0.6  # that a term required by a flipped term is flipped too
_UNEVEN_SWAP_SIZE = 3  # terms: one for two, or two for one


class MoveProposal(NamedTuple):
    switches: TermMasks
    log_hastings_ratio: np.ndarray | float = 0  # log q(reverse move) - log q(move)


def sample_blocks(moves: Moves, max_columns: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Partition the indices into `moves.movable_terms` into blocks of about `max_columns` columns.

    Similar terms tend to share a block, so that they can be swapped.
    """
    term_count = len(moves.movable_terms)
    widths = moves.groups[moves.movable_terms] @ moves.problem.term_widths
    column_count = widths.sum()
    if column_count <= max_columns:
        return [np.arange(term_count)] if term_count else []
    neighborhoods = np.column_stack([np.arange(term_count), moves.similar_terms])[rng.permutation(term_count)]
    is_listed = rng.random(neighborhoods.shape) < _GROUPING_PROBABILITY
    is_listed[:, 0] = True
    listed = neighborhoods[is_listed]
    _, first_occurrences = np.unique(listed, return_index=True)
    order = listed[np.sort(first_occurrences)]
    block_count = -(-column_count // max_columns)
    block_indices = (np.cumsum(widths[order]) - 1).clip(0) * block_count // column_count
    return np.split(order, np.flatnonzero(np.diff(block_indices)) + 1)


def compute_swap_weights(moves: Moves, block: Int[np.ndarray, " block"]) -> Float[np.ndarray, "block block"]:
    """Return the relative probability of swapping each pair in `block`, which indexes `moves.movable_terms`."""
    return moves.term_similarity[np.ix_(block, block)] ** 2 + _BASE_SWAP_WEIGHT


def propose_swap(
    moves: Moves,
    models: TermMasks,
    terms: Int[np.ndarray, " block"],
    weights: Float[np.ndarray, "block block"],
    rng: np.random.Generator,
) -> MoveProposal:
    """Replace a uniformly drawn term of each model by an absent one, drawn in proportion to `weights`."""
    is_present = models[:, terms]
    chain_indices = np.arange(len(models))
    dropped = (is_present * rng.random(is_present.shape)).argmax(1)
    cumulative_weights = np.cumsum(weights[dropped] * ~is_present, axis=1)
    added = (cumulative_weights > rng.random((len(models), 1)) * cumulative_weights[:, -1:]).argmax(1)
    is_possible = is_present[chain_indices, dropped] & ~is_present[chain_indices, added]

    is_present[chain_indices, dropped] = False
    is_present[chain_indices, added] = True
    reverse_total = (weights[added] * ~is_present).sum(1)
    hastings_ratio = np.where(is_possible, cumulative_weights[:, -1] / reverse_total, 1)
    switches = moves.groups[terms[dropped]] | moves.groups[terms[added]]
    return MoveProposal(switches=switches & is_possible[:, None], log_hastings_ratio=np.log(hastings_ratio))


def propose_multi_flip(
    moves: Moves, models: TermMasks, terms: Int[np.ndarray, " block"], rng: np.random.Generator
) -> MoveProposal:
    """Switch a few terms and some that they require, since constraints can disconnect the single switches."""
    constraints = moves.constraints
    draws = rng.random((len(models), len(terms)))
    mean_flip_count = rng.uniform(*_MEAN_FLIP_COUNT_RANGE, (len(models), 1))
    is_flipped = np.zeros(models.shape, bool)
    is_flipped[:, terms] = draws * len(terms) < mean_flip_count
    is_required = is_flipped[:, terms] @ constraints.requires[terms]
    is_flipped |= is_required & (rng.random(models.shape) < _REQUIRED_FLIP_PROBABILITY)
    switches = is_flipped[:, moves.groups.argmax(1)]  # each group follows its first term
    return MoveProposal(switches=switches & constraints.is_reachable & ~constraints.is_fixed)


def propose_uneven_swap(
    moves: Moves, models: TermMasks, terms: Int[np.ndarray, " block"], rng: np.random.Generator
) -> MoveProposal:
    """Replace one term by two, or two by one. At a limit on size, a group of terms cannot enter otherwise."""
    is_present = models[:, terms]
    drop_count = rng.integers(1, _UNEVEN_SWAP_SIZE, (len(models), 1))
    add_count = _UNEVEN_SWAP_SIZE - drop_count
    # A random order in which the present terms come first.
    ranks = np.argsort(np.argsort(rng.random(is_present.shape) - is_present, axis=1), axis=1)
    is_chosen = (ranks < drop_count) | (ranks >= len(terms) - add_count)
    present_count = is_present.sum(1)
    absent_count = len(terms) - present_count
    is_possible = (present_count >= drop_count[:, 0]) & (absent_count >= add_count[:, 0])
    # The number of ways to choose this swap, over the number of ways to choose its reverse.
    hastings_ratio = np.where(
        drop_count[:, 0] == 1, absent_count / (present_count + 1), present_count / (absent_count + 1)
    )
    return MoveProposal(
        switches=(is_chosen @ moves.groups[terms]) & is_possible[:, None],
        log_hastings_ratio=np.log(np.where(is_possible, hastings_ratio, 1)),
    )
