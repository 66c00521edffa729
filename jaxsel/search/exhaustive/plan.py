"""Plan a search: its blocks and chunks, whether to compile, and whether it exceeds the time limit."""

from __future__ import annotations

import math
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxsel.errors import JaxselError
from jaxsel.fitting.planner import should_compile
from jaxsel.fitting.problem import Problem
from jaxsel.runtime.devices import count_cores, is_accelerator, override_platform
from jaxsel.runtime.parallel.workers import get_executor_capacity
from jaxsel.search.candidates.constraints import Constraints
from jaxsel.search.candidates.diagram import MAX_REPORTED_COUNT, TooManyModels
from jaxsel.search.candidates.sets import AdmissibleModels, BlockShape, Candidates, SubsetBlocks, count_models
from jaxsel.solvers.device_reduction import DEVICE_DEPTHS

MAX_MODEL_COUNT = 2.0**53  # model indices are float64, which is exact up to this value
_CHUNK_SECONDS = 0.08  # the target duration of one chunk
_ACCELERATOR_SPEEDUP = 64  # relative to one core
_MIN_ACCELERATED_TREE_DEPTH = 17  # shallower blocks of a subset solver are limited by their work on the host
_GOLDEN_RATIO_FRACTION = 0.618  # of the chunk count; multiples of this stride are evenly distributed
_MAX_FREE_TERM_WIDTH = 6  # columns
_PRIORITY_PER_COLUMN = 100  # exceeds any log variance inflation, so that width takes precedence
_COST_SAMPLE_SIZE = 32  # blocks of each depth
_TYPICAL_BLOCK_DEPTH = 20  # for the time estimate of a search that cannot be enumerated
_TYPICAL_COLUMN_COUNT = 8  # likewise

_SECONDS_PER_HOUR = 3600
_HOURS_PER_DAY = 24
_HOURS_PER_YEAR = 8766
_MAX_HOURS_SHOWN_AS_HOURS = 72
_MAX_HOURS_SHOWN_AS_DAYS = 2e4
_MAX_COUNT_SHOWN_IN_FULL = 1e22


class Route(NamedTuple):
    """The methods that a search may use, and its cost per model."""

    by_block: bool = True  # whether the problem's subset solver may reduce whole blocks
    repeats: float = 1  # the cost of one model, counted in fits
    by_device: bool = False  # whether an accelerator may reduce whole blocks of GLMs or GLMMs


class ChunkLayout(NamedTuple):
    """Determines the models of each chunk. A checkpoint stores it, so that another machine resumes the same chunks."""

    shape: BlockShape
    sizes: dict[int, int]  # the number of blocks in a chunk, by their depth


class _ChunkSequence(NamedTuple):
    """The chunks whose blocks have one depth."""

    depth: int
    chunk_count: int
    stride: int  # coprime to `chunk_count`, so that its multiples visit every chunk


@dataclass(frozen=True)
class Plan:
    """The division of `candidates` into chunks, with the estimated time on one core."""

    candidates: Candidates
    layout: ChunkLayout
    compiled: bool
    core_seconds: float

    @property
    def model_count(self) -> float:
        return count_models(self.candidates)

    @cached_property
    def _sequences(self) -> list[_ChunkSequence]:
        sequences = []
        for depth, block_count in sorted(self.candidates.counts.items(), reverse=True):
            chunk_count = -(-int(block_count) // self.layout.sizes[depth])
            stride = int(_GOLDEN_RATIO_FRACTION * chunk_count)
            while math.gcd(stride, chunk_count) != 1:
                stride += 1
            sequences.append(_ChunkSequence(depth=depth, chunk_count=chunk_count, stride=stride))
        return sequences

    @property
    def chunk_count(self) -> int:
        return sum(sequence.chunk_count for sequence in self._sequences)

    def get_chunk(self, chunk_index: int) -> tuple[int, range]:
        """Return the depth and the indices of the blocks in the chunk at `chunk_index`.

        The last blocks, which contain the strongest terms, come first, and the others follow in a strided order.
        Good models are then found early, and the elapsed time predicts the remaining time.
        """
        for depth, chunk_count, stride in self._sequences:
            if chunk_index < chunk_count:
                size = self.layout.sizes[depth]
                start = (chunk_index * stride - 1) % chunk_count * size
                return depth, range(start, min(start + size, int(self.candidates.counts[depth])))
            chunk_index -= chunk_count
        raise IndexError(chunk_index)

    def get_blocks(self, depth: int, block_indices: range) -> SubsetBlocks:
        """Return the blocks at `block_indices` among those of `depth`."""
        return self.candidates.get_blocks(depth, np.arange(block_indices.start, block_indices.stop))


def plan_search(
    problem: Problem,
    source: Constraints | Candidates,
    max_hours: float,
    route: Route = Route(),  # noqa: B008
    executor: Executor | None = None,
    layout: ChunkLayout | None = None,
) -> Plan:
    """Plan the search of `source`, which is either constraints or the models themselves.

    A checkpoint's `layout` fixes the chunks. Raises JaxselError if the search would take more than `max_hours`.
    """

    def enumerate_candidates(compiled: bool) -> tuple[Candidates, BlockShape]:
        shape = layout.shape if layout else _choose_block_shape(problem, route, compiled)
        return _enumerate_candidates(problem, source, shape, max_hours), shape

    def create_plan(candidates: Candidates, shape: BlockShape, compiled: bool) -> Plan:
        sizes = {}
        core_seconds = 0.0
        for depth, block_count in candidates.counts.items():
            block_seconds = route.repeats * _estimate_block_seconds(problem, candidates, depth, compiled)
            sizes[depth] = _choose_chunk_size(problem, depth, block_seconds, compiled)
            core_seconds += block_count * block_seconds
        chunk_layout = layout or ChunkLayout(shape=shape, sizes=sizes)
        return Plan(candidates=candidates, layout=chunk_layout, compiled=compiled, core_seconds=core_seconds)

    candidates, shape = enumerate_candidates(compiled=False)
    plan = create_plan(candidates, shape, compiled=False)
    has_accelerator = False
    if should_compile(plan.core_seconds):
        has_accelerator = executor.submit(is_accelerator).result() if executor else is_accelerator()
        with override_platform(has_accelerator):
            if has_accelerator:  # on a CPU, both backends use the same blocks
                candidates, shape = enumerate_candidates(compiled=True)
            plan = create_plan(candidates, shape, compiled=True)
    if plan.core_seconds > _SECONDS_PER_HOUR * max_hours:  # otherwise even one core suffices
        check_time(plan.model_count, plan.core_seconds / estimate_core_count(has_accelerator, executor), max_hours)
    return plan


def estimate_core_count(has_accelerator: bool, executor: Executor | None) -> float:
    """Return the available throughput in cores. Each worker of `executor` has one core or one accelerator."""
    cores_per_worker = _ACCELERATOR_SPEEDUP if has_accelerator else 1
    if executor:
        return get_executor_capacity(executor) * cores_per_worker
    return cores_per_worker if has_accelerator else count_cores()


def check_time(model_count: float, seconds: float, max_hours: float) -> None:
    """Raise JaxselError if `seconds`, the estimated time for `model_count` models, exceeds `max_hours`."""
    if seconds > _SECONDS_PER_HOUR * max_hours:
        raise _create_size_error(model_count, seconds, max_hours)


def _enumerate_candidates(
    problem: Problem, source: Constraints | Candidates, shape: BlockShape, max_hours: float
) -> Candidates:
    """Return the models of `source` in blocks of `shape`. Raises JaxselError if they are too many to index."""
    try:
        candidates = AdmissibleModels(source, shape) if isinstance(source, Constraints) else source
    except TooManyModels as error:
        raise _create_size_error(error.count, _estimate_min_seconds(problem, error.count), None) from None
    model_count = count_models(candidates)
    if model_count > MAX_MODEL_COUNT:
        raise _create_size_error(model_count, _estimate_min_seconds(problem, model_count), max_hours)
    return candidates


def _choose_chunk_size(problem: Problem, depth: int, block_seconds: float, compiled: bool) -> int:
    """Return the number of blocks of `depth` that take about `_CHUNK_SECONDS`."""
    min_accelerated_depth = _MIN_ACCELERATED_TREE_DEPTH if problem.subset_solver else 1
    speedup = _ACCELERATOR_SPEEDUP if compiled and depth >= min_accelerated_depth and is_accelerator() else 1
    block_count = 2 ** round(math.log2(max(_CHUNK_SECONDS * speedup / block_seconds, 1)))
    return max(block_count, 1 if depth else problem.get_batch_size(compiled))


def _choose_block_shape(problem: Problem, route: Route, compiled: bool) -> BlockShape:
    solver = problem.subset_solver
    coding = problem.design.coding
    term_count = coding.term_count
    widths = coding.widths[:term_count]
    may_be_free = ~coding.has_variable_coding & (widths == problem.term_widths)
    if route.by_device and compiled and is_accelerator():
        return BlockShape(depths=DEVICE_DEPTHS, may_be_free=may_be_free, priority=np.zeros(term_count))
    if not (route.by_block and solver and term_count):
        return BlockShape(depths=(), may_be_free=np.zeros(term_count, bool), priority=np.zeros(term_count))

    # Wide terms are decided first because they are expensive in the tree. So are terms that the other columns and the
    # response nearly determine: they make a Gram matrix ill-conditioned, or their absence makes a model negligible.
    variance_inflation = solver.compute_variance_inflation()
    log_inflation = np.log(np.maximum.reduceat(np.abs(variance_inflation), coding.starts)[:term_count])
    return BlockShape(
        depths=solver.get_depths(compiled),
        may_be_free=may_be_free & (widths <= _MAX_FREE_TERM_WIDTH),
        priority=log_inflation + _PRIORITY_PER_COLUMN * widths,
    )


def _estimate_block_seconds(problem: Problem, candidates: Candidates, depth: int, compiled: bool) -> float:
    """Return the mean time on one core for a block of `depth`, from an evenly spaced sample of `candidates`."""
    block_count = int(candidates.counts[depth])
    sample_indices = np.linspace(0, block_count - 1, min(block_count, _COST_SAMPLE_SIZE)).astype(int)
    sample = candidates.get_blocks(depth, sample_indices)
    widths = np.r_[problem.term_widths, 0]  # the padding index, -1, has no columns
    solver = problem.subset_solver
    if depth and solver:
        return float(np.mean([solver.estimate_seconds(tuple(row), compiled) for row in widths[sample.free].tolist()]))
    mean_column_counts = widths[sample.base].sum(1) + widths[sample.free].sum(1) / 2 + 1
    return float(np.mean([problem.estimate_seconds(count, compiled) for count in mean_column_counts])) * 2**depth


def _estimate_min_seconds(problem: Problem, model_count: float) -> float:
    """Return an optimistic time for `model_count` models of `problem`, compiled and on all cores."""
    if problem.subset_solver:
        block_seconds = problem.subset_solver.estimate_seconds((1,) * _TYPICAL_BLOCK_DEPTH, True)
        model_seconds = block_seconds / 2**_TYPICAL_BLOCK_DEPTH
    else:
        model_seconds = problem.estimate_seconds(_TYPICAL_COLUMN_COUNT, True)
    return model_count * model_seconds / count_cores()


def _create_size_error(model_count: float, seconds: float, max_hours: float | None) -> JaxselError:
    """Return the error for too large a search. If `max_hours` is None, `model_count` is only a lower bound."""
    is_lower_bound = max_hours is None or model_count > MAX_REPORTED_COUNT
    model_count = min(model_count, MAX_REPORTED_COUNT)
    hours = min(seconds, MAX_REPORTED_COUNT) / _SECONDS_PER_HOUR
    if is_lower_bound:
        count_text = f"at least {model_count:.3g}"
    else:
        count_text = f"{model_count:,.0f}" if model_count < _MAX_COUNT_SHOWN_IN_FULL else f"{model_count:.3g}"
    duration_text = f"{'at least' if is_lower_bound else 'about'} {_format_duration(hours)}"
    if max_hours is None or model_count > MAX_MODEL_COUNT:
        advice = "The constraints are too tangled, or the models too many, to enumerate at any `max_hours`."
    else:
        advice = f"To run it anyway, raise `max_hours` (now {max_hours:g}) to {math.ceil(hours)} or more."
    return JaxselError(
        f"This search has {count_text} models, which would take {duration_text}. "
        "Use search='bound' for the best models or search='sample' for weights, or narrow it with `max_terms`, "
        f"`fixed`, `max_correlation` or `excludes`. {advice}"
    )


def _format_duration(hours: float) -> str:
    if hours > _MAX_HOURS_SHOWN_AS_DAYS:
        return f"{hours / _HOURS_PER_YEAR:.3g} years"
    if hours > _MAX_HOURS_SHOWN_AS_HOURS:
        return f"{hours / _HOURS_PER_DAY:.3g} days"
    return f"{hours:.3g} hours"
