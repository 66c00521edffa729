"""Reduce blocks of linear models: project out the base columns by QR, then traverse the tree of the free terms."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.runtime.backend import reshape_to_batches, run_kernel
from jaxsel.runtime.devices import is_accelerator, scale_batch_size
from jaxsel.solvers.basis import orthonormalize
from jaxsel.solvers.fits import ParameterEstimates
from jaxsel.solvers.least_squares import tree
from jaxsel.solvers.least_squares.replicate_trees import cross_validate_block
from jaxsel.solvers.least_squares.solver import LeastSquaresSolver
from jaxsel.solvers.least_squares.top_k import TopKBuffer
from jaxsel.solvers.subset_reduction import FoldGrams, Scoring, SubsetModels, SubsetSummary


class TreeTiling(NamedTuple):
    """The division of the tree into kernel calls on one backend. Work is counted in matrix entries."""

    depths: tuple[int, ...]  # the block depths that a plan should use
    max_subtree_entries: int  # in the subtree that a kernel traverses
    batch_entries: int  # in the subtrees that a kernel traverses together
    batches_per_call: int
    unrolled_columns: int = 0  # the total width of the last levels that the kernel unrolls


_HOST_DEPTHS = (6, 8, 10, 12, 14, 16, 18, 20)
_NUMPY_TILING = TreeTiling(depths=_HOST_DEPTHS, max_subtree_entries=2**16, batch_entries=2**19, batches_per_call=1)
_CPU_TILING = TreeTiling(depths=_HOST_DEPTHS, max_subtree_entries=2**16, batch_entries=2**16, batches_per_call=32)
_ACCELERATOR_TILING = TreeTiling(
    depths=(*_HOST_DEPTHS, 23, 26, 28),
    max_subtree_entries=2**24,
    batch_entries=2**30,
    batches_per_call=1,
    unrolled_columns=5,
)
# A chunk of shallow blocks has at most this many, so a larger batch would hold only padding.
_MAX_BATCH_ROOTS = 2**11
_MIN_EIGENVALUE_TO_ROUNDING_RATIO = 100
_SECONDS_PER_BLOCK = 4e-5
_NUMPY_SECONDS_PER_ENTRY = 5e-9
_COMPILED_SECONDS_PER_ENTRY = 1.5e-9


def _get_tiling(compiled: bool) -> TreeTiling:
    if compiled and is_accelerator():
        return _ACCELERATOR_TILING._replace(batch_entries=scale_batch_size(_ACCELERATOR_TILING.batch_entries))
    return _CPU_TILING if compiled else _NUMPY_TILING


class ProjectedGrams(NamedTuple):
    """Blocks whose base columns are projected out of the targets, which are the free columns and the response."""

    columns: Int[np.ndarray, "blocks columns"]  # the base columns, followed by the free ones
    gram: Float[np.ndarray, "blocks targets targets"]  # of the residuals
    slopes: Float[np.ndarray, "blocks base targets"]  # of the regression of each target on the base
    basis_transform: Float[np.ndarray, "blocks base base"]
    null_projector: Float[np.ndarray, "blocks base base"] | None
    base_rank: Int[np.ndarray, " blocks"]

    def select(self, rows: np.ndarray) -> "ProjectedGrams":
        return ProjectedGrams._make(None if field is None else field[rows] for field in self)


class _SubtreeResults(NamedTuple):
    """The results below the upper levels. Each subtree's weights are relative to its `best_score`."""

    best_score: Float[np.ndarray, " subtrees"]  # infinite if the subtree was skipped
    sums: tree.MomentSums
    term_weights: Float[np.ndarray, "terms subtrees"]
    best_models: SubsetModels


class LeastSquaresSubsetSolver:
    """The `CrossValidatingSubsetSolver` for the models of `solver`."""

    auxiliary_df = 1  # the residual variance
    min_depth = 4

    def __init__(self, solver: LeastSquaresSolver) -> None:
        self.solver = solver

    def compute_variance_inflation(self) -> Float[np.ndarray, " columns"]:
        return self.solver.compute_variance_inflation(len(self.solver.gram))[:-1]

    def get_depths(self, compiled: bool) -> tuple[int, ...]:
        return _get_tiling(compiled).depths

    def estimate_seconds(self, widths: tuple[int, ...], compiled: bool) -> float:
        seconds_per_entry = _COMPILED_SECONDS_PER_ENTRY if compiled else _NUMPY_SECONDS_PER_ENTRY
        return _SECONDS_PER_BLOCK + tree.count_entries(widths) * seconds_per_entry

    def reduce_subsets(
        self, base: np.ndarray, free: np.ndarray, widths: tuple[int, ...], scoring: Scoring, compiled: bool
    ) -> tuple[Bool[np.ndarray, " blocks"], SubsetSummary | None]:
        blocks, is_accepted = self._project_out_base(base, free)
        is_accepted &= scoring.rank_penalty[blocks.base_rank + free.shape[1]] < np.inf
        if not is_accepted.any():
            return is_accepted, None
        return is_accepted, self._reduce_blocks(blocks.select(is_accepted), widths, scoring, compiled)

    def cross_validate_subsets(
        self, grams: FoldGrams, widths: tuple[int, ...], compiled: bool
    ) -> Float[np.ndarray, "subsets sums"] | None:
        min_eigenvalue = np.linalg.eigvalsh(grams.training.T)[:, 0].min()
        if min_eigenvalue * self.solver.condition_limit > 1:
            return cross_validate_block(grams, widths, compiled)
        return None

    def _project_out_base(
        self, base: np.ndarray, free: np.ndarray
    ) -> tuple[ProjectedGrams, Bool[np.ndarray, " blocks"]]:
        """Return the projected blocks, and whether each is well enough conditioned for its Gram matrix.

        No subset of columns is worse conditioned than the whole set, so one eigenvalue decides for a whole block.
        """
        triangle = self.solver.reduced.triangle
        noise = self.solver.reduced.noise
        basis = orthonormalize(triangle, noise, base)
        targets = np.c_[free, np.full(len(free), -1)]
        slopes, residuals = basis.regress(triangle.T[targets].mT)
        gram = residuals.mT @ residuals

        squared_rounding = noise[targets] ** 2 + ((noise[base][:, :, None] * slopes) ** 2).sum(1)
        norms = np.sqrt(np.maximum(gram.diagonal(axis1=1, axis2=2), squared_rounding))
        min_eigenvalue = np.linalg.eigvalsh(gram / norms[:, None] / norms[:, :, None])[:, 0]
        rounding_limit = _MIN_EIGENVALUE_TO_ROUNDING_RATIO * (squared_rounding / norms**2).sum(1)
        blocks = ProjectedGrams(
            columns=np.c_[base, free],
            gram=gram,
            slopes=slopes,
            basis_transform=basis.basis_transform,
            null_projector=basis.null_projector,
            base_rank=basis.rank,
        )
        return blocks, min_eigenvalue > np.maximum(1 / self.solver.condition_limit, rounding_limit)

    def _reduce_blocks(
        self, blocks: ProjectedGrams, widths: tuple[int, ...], scoring: Scoring, compiled: bool
    ) -> SubsetSummary:
        """Traverse the upper levels of `blocks` on NumPy, and the subtrees below them in the kernel."""
        block_count = len(blocks.base_rank)
        upper_depth = tree.find_upper_depth(widths, _get_tiling(compiled).max_subtree_entries)
        gram, levels = tree.descend(blocks.gram.transpose(1, 2, 0), widths[:upper_depth])
        root_rank = (tree.count_leaf_columns(widths[:upper_depth])[:, None] + blocks.base_rank).ravel()
        subtrees = self._reduce_subtrees(gram, root_rank, widths[upper_depth:], upper_depth, scoring, compiled)

        # Express each subtree's weights relative to the best model of its block.
        subtree_scores = subtrees.best_score.reshape(-1, block_count)
        best_score = subtree_scores.min(0)
        rescale = np.exp((np.nan_to_num(best_score, posinf=0) - subtree_scores) / 2).ravel()
        sums = tree.MomentSums(moments=subtrees.sums.moments * rescale, variance=subtrees.sums.variance * rescale)
        sums, upper_term_weights = tree.ascend(sums, levels, block_count)
        lower_term_weights = (subtrees.term_weights * rescale).reshape(len(subtrees.term_weights), -1, block_count)
        term_weights = np.vstack([*upper_term_weights, lower_term_weights.sum(1)])

        averaged = np.flatnonzero(best_score < np.inf)
        weight = sums.moments[-1, -1, averaged]
        moments = (sums.moments[..., averaged] / weight).T
        return SubsetSummary(
            is_aliased=blocks.base_rank < blocks.basis_transform.shape[1],
            singular_counts=np.zeros(block_count, int),
            best_models=subtrees.best_models,
            averaged_blocks=averaged,
            log_weight=np.log(weight) - best_score[averaged] / 2,
            importance=(term_weights[:, averaged] / weight).T,
            estimates=self._compute_estimates(blocks.select(averaged), moments, sums.variance[averaged] / weight),
        )

    def _reduce_subtrees(
        self,
        gram: Float[np.ndarray, "size size subtrees"],
        root_rank: Int[np.ndarray, " subtrees"],
        widths: tuple[int, ...],
        upper_depth: int,
        scoring: Scoring,
        compiled: bool,
    ) -> _SubtreeResults:
        """Run the kernel on the subtrees below `upper_depth` levels, except those that cannot affect the result."""
        subtree_count = len(root_rank)
        row_count = np.array(float(self.solver.row_count))
        penalty, ranks = tree.compute_leaf_penalties(scoring, root_rank, widths, upper_depth)
        penalty += self.solver.constant
        variance_per_rss = scoring.variance_inflation[ranks] / (self.solver.row_count - ranks)
        active_subtrees = _find_active_subtrees(gram, penalty, row_count, len(widths), scoring)

        best_score = np.full(subtree_count, np.inf)
        sums = tree.MomentSums(moments=np.zeros_like(gram), variance=np.zeros(subtree_count))
        term_weights = np.zeros((len(widths), subtree_count))
        top_models = TopKBuffer(scoring, tree.count_leaf_columns(widths))
        is_singular = np.zeros(1 << len(widths), bool)  # only a mixed model can be singular

        tiling = _get_tiling(compiled)
        is_on_accelerator = compiled and is_accelerator()
        max_batch_size = _choose_batch_size(tiling, widths, is_on_accelerator)
        subtrees_per_call = max_batch_size * tiling.batches_per_call
        for start in range(0, len(active_subtrees), subtrees_per_call):
            subtrees = active_subtrees[start : start + subtrees_per_call]
            batch_size = max_batch_size if compiled else len(subtrees)
            batches = tuple(
                _arrange_batches(array[subtrees], tiling.batches_per_call, batch_size)
                for array in (gram.T, penalty, variance_per_rss)
            )
            scores, *outputs = run_kernel(
                tree.reduce_subtree,
                batches,
                (row_count,),
                compiled=compiled,
                widths=widths,
                unrolled_columns=tiling.unrolled_columns,
            )
            for target, output in zip((best_score, sums.moments, sums.variance, term_weights), outputs):
                by_subtree = np.moveaxis(np.asarray(output), 0, -2).reshape(*target.shape[:-1], -1)
                target[..., subtrees] = by_subtree[..., : len(subtrees)]
            if is_on_accelerator and scoring.keep < scores.size:
                top_models.add_device_subtrees(subtrees, best_score[subtrees], root_rank[subtrees], scores)
            else:
                get_leaves = partial(_get_leaves, np.asarray(scores), is_singular)
                top_models.add_subtrees(subtrees, best_score[subtrees], root_rank[subtrees], get_leaves)
        best_models = top_models.get_models(subtree_count >> upper_depth, upper_depth)
        return _SubtreeResults(best_score=best_score, sums=sums, term_weights=term_weights, best_models=best_models)

    def _compute_estimates(
        self, blocks: ProjectedGrams, moments: np.ndarray, variance: np.ndarray
    ) -> ParameterEstimates:
        """Return the averaged estimates of `blocks` from the normalised `moments` and residual `variance`.

        The base coefficients are a linear function of the free ones, plus an error that is independent of them.
        """
        block_count, column_count = blocks.columns.shape
        base_count = blocks.basis_transform.shape[1]
        free_count = column_count - base_count
        response_scale = self.solver.reduced.response_scale

        free_coef = -moments[:, :-1, -1]
        base_coef = (blocks.slopes @ moments[:, :, -1:])[:, :, 0]
        cov, basis_transform = np.zeros((2, block_count, column_count, column_count))
        cov[:, :base_count, :base_count] = variance[:, None, None] * np.eye(base_count)
        cov[:, base_count:, base_count:] = moments[:, :-1, :-1] - free_coef[:, None] * free_coef[:, :, None]
        basis_transform[:, :base_count] = np.concatenate([blocks.basis_transform, -blocks.slopes[:, :, :-1]], axis=2)
        basis_transform[:, base_count:, base_count:] = np.eye(free_count)
        null_projector = blocks.null_projector
        if null_projector is not None:
            null_projector = np.pad(null_projector, ((0, 0), (0, free_count), (0, free_count)))
        return ParameterEstimates(
            columns=blocks.columns,
            coef=np.c_[base_coef, free_coef] * response_scale,
            cov=cov,
            covariance_scale=np.full(block_count, response_scale**2),
            dispersion=variance * response_scale**2 * self.solver.total_weight,
            basis_transform=basis_transform,
            null_projector=null_projector,
        )


def _find_active_subtrees(
    gram: np.ndarray, penalty: np.ndarray, row_count: np.ndarray, depth: int, scoring: Scoring
) -> np.ndarray:
    """Return the indices of the subtrees that may contain a model to keep, or may have non-negligible weight."""
    full_model_gram, _ = tree.eliminate_columns(gram, len(gram) - 1)
    min_score = row_count * np.log(full_model_gram[0, 0]) + penalty.min(1)
    min_combined_score = min_score - 2 * np.log(2) * depth  # of the weights of all 2^depth leaves together
    return np.flatnonzero((min_score <= scoring.cutoff) | (min_combined_score < scoring.negligible_score))


def _choose_batch_size(tiling: TreeTiling, widths: tuple[int, ...], is_on_accelerator: bool) -> int:
    """Return the number of subtrees with `widths` in one batch, which is a power of two."""
    subtree_count = max(tiling.batch_entries // tree.count_entries(widths), 1)
    batch_size = 1 << (subtree_count.bit_length() - 1)
    return min(batch_size, _MAX_BATCH_ROOTS) if is_on_accelerator else batch_size


def _arrange_batches(array: np.ndarray, batch_count: int, batch_size: int) -> np.ndarray:
    """Reshape `array` from (subtrees, ...) to (`batch_count`, ..., `batch_size`), with padding."""
    return np.ascontiguousarray(np.moveaxis(reshape_to_batches(array, batch_count, batch_size), 1, -1))


def _get_leaves(scores: np.ndarray, is_singular: np.ndarray, index: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the leaf scores of the subtree at `index` in the batched `scores`, together with `is_singular`."""
    batch, root = divmod(index, scores.shape[2])
    return scores[batch, :, root], is_singular
