"""The sweep update, which refits linear models after adding or dropping a few columns.

Sweeping the Gram matrix G on a model's columns P, with A the absent columns and the response, gives

    M[P, P] = -inv(G[P, P]),  M[P, A] = inv(G[P, P]) G[P, A],  M[A, A] = G[A, A] - G[A, P] M[P, A]

and M[y, y] is the rss. Switching column k lowers the rss by M[k, y]^2 / M[k, k], whether k is added (M[k, k] > 0) or
dropped (M[k, k] < 0).
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.solvers.basis import orthonormalize_padded
from jaxsel.solvers.fits import ColumnIndices, pad_slots, split_into_batches
from jaxsel.solvers.gram import BatchMapper, Proposal
from jaxsel.solvers.scaling import ReducedRows

_MAX_BATCH_ENTRIES = 2**19  # matrix entries that one thread sweeps at a time
_MAX_PADDED_WIDTH = 4  # columns; wider moves of one model are evaluated apart from the others
_RIDGE = 1e-15  # added to a Gram matrix's unit diagonal, so that exact aliases do not fail a whole batch
_ALIAS_TOLERANCE = 1e-20  # on the diagonal of the null-space projector

# What a proposal does to a column. Larger codes are applied first, so that a column can replace its own alias.
_UNCHANGED = 0
_ADD = 1
_DROP = 2


class SweepUpdater:
    """A `FitUpdater` that holds each model's swept Gram matrix.

    The rows and columns of `matrix` are the block's, then a padding slot, then the response. Proposals that switch
    fewer columns than others end in the padding slot. Pivots and an rss below 1 / `condition_limit` are inaccurate.
    """

    def __init__(
        self,
        matrix: Float[np.ndarray, "models order order"],
        rank: Int[np.ndarray, " models"],
        is_accurate: Bool[np.ndarray, " models"],
        condition_limit: float,
    ) -> None:
        self.rank = rank
        self.invalid_count = 0
        self._matrix = matrix
        self._is_accurate = is_accurate
        self._condition_limit = condition_limit
        self._padding_slot = matrix.shape[1] - 2

    @classmethod
    def from_models(
        cls,
        gram: np.ndarray,
        reduced: ReducedRows,
        columns: ColumnIndices,
        block: Int[np.ndarray, " block"],
        condition_limit: float,
        map_batches: BatchMapper,
    ) -> "SweepUpdater":
        """Sweep `gram` on each model's `columns`, and keep the part for `block`."""
        order = len(block) + 2
        matrix = np.zeros((len(columns), order, order))
        rank = (columns >= 0).sum(1)
        is_accurate = np.zeros(len(columns), bool)

        @np.errstate(all="ignore")
        def sweep_batch(indices: np.ndarray) -> None:
            batch_columns = pad_slots(columns[indices], 0)
            inverse, is_aliased, rank[indices] = _invert_grams(gram, reduced, batch_columns, condition_limit)
            swept = _sweep_block(gram, batch_columns, block, inverse, is_aliased)
            matrix[indices] = swept
            has_accurate_rss = swept[:, -1, -1] * condition_limit > 1
            is_accurate[indices] = _is_well_conditioned(inverse, condition_limit) & has_accurate_rss

        batch_size = _MAX_BATCH_ENTRIES // (columns.shape[1] + order) ** 2 + 1
        map_batches(sweep_batch, split_into_batches(np.argsort(rank), batch_size))
        return cls(matrix, rank, is_accurate, condition_limit)

    @property
    def rss(self) -> Float[np.ndarray, " models"]:
        return np.where(self._is_accurate, self._matrix[:, -1, -1], np.nan)

    @np.errstate(all="ignore")
    def propose(
        self,
        model_indices: Int[np.ndarray, " proposals"],
        is_present: Bool[np.ndarray, "#proposals block"],
        is_switched: Bool[np.ndarray, "proposals block"],
    ) -> Proposal:
        slots, actions = self._order_switches(is_present, is_switched)
        step_count = slots.shape[1]
        gathered = np.full((len(slots), step_count + 1), -1)  # the switched slots, then the response
        gathered[:, :-1] = slots
        submatrix = self._matrix[model_indices[:, None, None], gathered[:, :, None], gathered[:, None]]
        is_accurate = self._is_accurate[model_indices]
        for step in range(step_count):
            pivot = np.where(actions[:, step] == _UNCHANGED, np.inf, submatrix[:, 0, 0])
            is_accurate &= np.abs(pivot) * self._condition_limit > 1
            multipliers = submatrix[:, :1, 1:] / pivot[:, None, None]
            submatrix = submatrix[:, 1:, 1:] - submatrix[:, 1:, :1] * multipliers
        rss = submatrix[:, 0, 0]
        return Proposal(
            model_indices=model_indices,
            slots=slots,
            rss=np.where(is_accurate & (rss * self._condition_limit > 1), rss, np.nan),
            rank=self.rank[model_indices] + (actions == _ADD).sum(1) - (actions == _DROP).sum(1),
        )

    def accept(self, proposal: Proposal, is_accepted: Bool[np.ndarray, " proposals"]) -> None:
        invalidated = proposal.model_indices[is_accepted & np.isnan(proposal.rss)]
        self.invalid_count += int(self._is_accurate[invalidated].sum())
        self._is_accurate[invalidated] = False
        is_updated = is_accepted & self._is_accurate[proposal.model_indices]
        self.rank[proposal.model_indices[is_updated]] = proposal.rank[is_updated]
        for slots in proposal.slots.T:
            is_swept = is_updated & (slots != self._padding_slot)
            self._sweep_slots(proposal.model_indices[is_swept], slots[is_swept])

    def create_scan(self, slots: Int[np.ndarray, " steps"]) -> "SweepScan":
        rows = self._matrix.take(slots, 1).take(np.append(slots, -1), 2)
        return SweepScan(rows, self.rss, self.rank, self._condition_limit)

    def _order_switches(self, is_present: np.ndarray, is_switched: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the slots that each proposal switches, drops first and padding last, and the action on each."""
        actions = np.zeros((len(is_switched), self._padding_slot + 1), np.int8)
        actions[:, :-1] = is_switched << is_present.view(np.int8)  # _ADD, or _DROP if present
        step_count = max(is_switched.sum(1).max(), 1)
        if step_count == 1:
            slots = actions.argmax(1)[:, None]
        else:
            slots = np.argsort(-actions, axis=1, kind="stable")[:, :step_count]
        actions = actions[np.arange(len(actions))[:, None], slots]
        slots[actions == _UNCHANGED] = self._padding_slot
        return slots, actions

    def _sweep_slots(self, model_indices: np.ndarray, slots: np.ndarray) -> None:
        """Sweep the matrix of each of `model_indices` on its entry of `slots`, in place."""
        positions = np.arange(len(model_indices))
        pivot_row = self._matrix[model_indices, slots]
        pivot = pivot_row[positions, slots][:, None]
        self._matrix[model_indices] -= np.einsum("ni,nj->nij", pivot_row, pivot_row / pivot)
        pivot_row /= np.abs(pivot)
        pivot_row[positions, slots] = -1 / pivot[:, 0]
        self._matrix[model_indices, slots] = pivot_row
        self._matrix[model_indices, :, slots] = pivot_row


class SweepScan:
    """A `ColumnScan` over `rows`, the swept matrices' rows for the scanned columns, with the response's column last.

    No column is switched twice, so step k needs only row k of the updated matrix, and the rest is never formed.
    """

    def __init__(
        self,
        rows: Float[np.ndarray, "models steps steps+1"],
        rss: Float[np.ndarray, " models"],
        rank: Int[np.ndarray, " models"],
        condition_limit: float,
    ) -> None:
        self._rows = rows
        self._rss = rss
        self._rank = rank
        self._condition_limit = condition_limit
        self._inverse_pivots = np.zeros(rows.shape[:2])  # zero where a step was rejected
        self._step = 0

    def propose(self) -> tuple[Float[np.ndarray, " models"], Int[np.ndarray, " models"]]:
        step = self._step
        multipliers = self._rows[:, :step, step] * self._inverse_pivots[:, :step]
        pivot_row = self._rows[:, step, step:]
        pivot_row -= (multipliers[:, None] @ self._rows[:, :step, step:])[:, 0]
        pivot = pivot_row[:, 0]
        rss = self._rss - pivot_row[:, -1] ** 2 / pivot
        rss[np.minimum(np.abs(pivot), rss) * self._condition_limit <= 1] = np.nan
        self._proposed_rss = rss
        self._proposed_rank = self._rank + np.where(pivot > 0, 1, -1)
        return self._proposed_rss, self._proposed_rank

    def accept(self, is_accepted: Bool[np.ndarray, " models"]) -> None:
        step = self._step
        self._inverse_pivots[:, step] = np.where(is_accepted, 1 / self._rows[:, step, step], 0)
        self._rss = np.where(is_accepted, self._proposed_rss, self._rss)
        self._rank = np.where(is_accepted, self._proposed_rank, self._rank)
        self._step += 1


def compute_neighbor_fits(
    gram: np.ndarray,
    is_present: Bool[np.ndarray, " columns"],
    is_switched: Bool[np.ndarray, "moves columns"],
    condition_limit: float,
) -> tuple[Float[np.ndarray, " moves"], Int[np.ndarray, " moves"]] | None:
    """Return the rss and rank of the model with the columns `is_present`, after each move in `is_switched`.

    Returns None if the model or any of its neighbours has a condition number above `condition_limit`.
    """
    present = np.flatnonzero(is_present)
    block = np.concatenate([present, np.flatnonzero(~is_present & is_switched.any(0))])
    size = len(present)
    matrix = _sweep_leading_columns(gram, block, size)
    if matrix is None or not np.abs(matrix.diagonal()[:size]).sum() < condition_limit:
        return None

    updater = SweepUpdater(matrix[None], np.array([size]), np.array([True]), condition_limit)
    rss, rank = _propose_by_width(updater, is_present[None, block], is_switched.take(block, 1))
    coef = matrix[-1, :size]
    return (rss, rank) if rss.min() * condition_limit > 1 + coef @ coef else None


def _propose_by_width(
    updater: SweepUpdater, is_present: np.ndarray, is_switched: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rss and rank of the one model of `updater` after each move in `is_switched`.

    A call to `propose` pads its moves to the widest, at a cubic cost, so wide moves get a call for each width.
    """
    widths = is_switched.sum(1)
    if widths.max() <= _MAX_PADDED_WIDTH:
        proposal = updater.propose(np.zeros(len(widths), int), is_present, is_switched)
        return proposal.rss, proposal.rank
    rss = np.empty(len(widths))
    rank = np.empty(len(widths), int)
    padded_widths = np.maximum(widths, _MAX_PADDED_WIDTH)
    for width in set(padded_widths.tolist()):
        indices = np.flatnonzero(padded_widths == width)
        proposal = updater.propose(np.zeros(len(indices), int), is_present, is_switched[indices])
        rss[indices] = proposal.rss
        rank[indices] = proposal.rank
    return rss, rank


def _sweep_leading_columns(gram: np.ndarray, block: np.ndarray, size: int) -> np.ndarray | None:
    """Return one model's matrix for a `SweepUpdater`, or None if it is singular.

    The model has the first `size` columns of `block`, so the parts of M are slices, which `_sweep_block` has to
    select by matrix products.
    """
    indices = np.concatenate([block, [-1, -1]])
    matrix = gram.take(indices, 0).take(indices, 1)
    matrix[-2] = 0
    matrix[:, -2] = 0
    matrix[-2, -2] = 1
    try:
        inverse = np.linalg.inv(matrix[:size, :size])
    except np.linalg.LinAlgError:
        return None
    slopes = inverse @ matrix[:size, size:]
    matrix[size:, size:] -= matrix[size:, :size] @ slopes
    matrix[:size, :size] = -inverse
    matrix[:size, size:] = slopes
    matrix[size:, :size] = slopes.T
    return matrix


def _sweep_block(
    gram: np.ndarray, columns: ColumnIndices, block: np.ndarray, inverse: np.ndarray, is_aliased: np.ndarray
) -> Float[np.ndarray, "models order order"]:
    """Return the matrices for a `SweepUpdater`, given the `inverse` of each model's Gram matrix.

    M = G[A, A] - H' inverse H, where H has the Gram matrix's column for each absent column, and minus a unit vector
    for each present one. An aliased column gets a zero vector, so that every proposal to drop it is inaccurate.
    """
    padding_slot = len(block)
    indices = np.concatenate([block, [-1, -1]])
    is_occupied = (columns >= 0)[:, :, None]
    is_match = (columns[:, :, None] == indices) & is_occupied
    is_absent = ~is_match.any(1)
    is_absent[:, padding_slot] = False
    selector = gram[:, indices][columns] * (is_occupied & is_absent[:, None]) - (is_match & ~is_aliased[:, :, None])
    matrix = gram[np.ix_(indices, indices)] * (is_absent[:, None] & is_absent[:, :, None])
    matrix -= selector.mT @ (inverse @ selector)
    matrix[:, padding_slot, padding_slot] = 1
    return matrix


def _invert_grams(
    gram: np.ndarray, reduced: ReducedRows, columns: ColumnIndices, condition_limit: float
) -> tuple[Float[np.ndarray, "models slots slots"], Bool[np.ndarray, "models slots"], Int[np.ndarray, " models"]]:
    """Return a generalised inverse of each model's Gram matrix, which of its `columns` are aliased, and its rank."""
    is_occupied = columns >= 0
    identity = np.eye(columns.shape[1])
    entries = gram.take(columns[:, :, None] * len(gram) + columns[:, None])
    model_grams = np.where(is_occupied[:, None] & is_occupied[:, :, None], entries, identity)
    try:
        inverse = np.linalg.inv(model_grams + _RIDGE * identity)
    except np.linalg.LinAlgError:
        inverse = np.full_like(model_grams, np.nan)

    is_aliased = np.zeros_like(is_occupied)
    rank = is_occupied.sum(1)
    ill_conditioned = np.flatnonzero(~_is_well_conditioned(inverse, condition_limit))
    if len(ill_conditioned):
        basis = orthonormalize_padded(reduced.triangle, reduced.noise, columns[ill_conditioned])
        inverse[ill_conditioned] = basis.basis_transform @ basis.basis_transform.mT
        rank[ill_conditioned] = basis.rank
        if basis.null_projector is not None:
            is_aliased[ill_conditioned] = basis.null_projector.diagonal(axis1=1, axis2=2) > _ALIAS_TOLERANCE
    return inverse, is_aliased, rank


def _is_well_conditioned(inverse: np.ndarray, condition_limit: float) -> Bool[np.ndarray, " models"]:
    return np.abs(inverse.diagonal(axis1=1, axis2=2)).max(1, initial=0) < condition_limit
