"""Run a function on the indices of replicates, in parallel chunks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

from jaxsel.errors import JaxselError, check_count, check_number
from jaxsel.runtime.parallel.job import ChunkedJob
from jaxsel.runtime.parallel.scheduler import Resources, map_reduce
from jaxsel.search.exhaustive.plan import estimate_core_count

MAX_REPLICATE_COUNT = 1_000_000
_CHUNK_SECONDS = 0.1  # the target duration of one chunk
_MAX_CHUNK_ENTRIES = 2**21  # replicates times rows
_MAX_CHUNK_SIZE = 1024  # replicates
_MIN_CHUNK_COUNT = 4  # of a job that is worth dividing
_SECONDS_PER_HOUR = 3600

# Takes the indices of one chunk's replicates, and yields its results in lists. A job can be cancelled between lists.
ReplicateFunction = Callable[[range], Iterator[list]]


class _ReplicateJob(ChunkedJob[list]):
    """Concatenates the lists that `function` yields for consecutive chunks of `chunk_size` replicates."""

    item_name = "replicates"

    def __init__(self, function: ReplicateFunction, replicate_count: int, chunk_size: int) -> None:
        self.function = function
        self.item_count = replicate_count
        self.chunk_size = chunk_size

    def __len__(self) -> int:
        return math.ceil(self.item_count / self.chunk_size)

    def count_items(self, chunk: int) -> int:
        return len(self._get_indices(chunk))

    def compute_parts(self, chunk: int, hint: None) -> Iterator[list]:
        return self.function(self._get_indices(chunk))

    def merge(self, first: list, second: list) -> list:
        first.extend(second)
        return first

    def _get_indices(self, chunk: int) -> range:
        start = chunk * self.chunk_size
        return range(start, min(start + self.chunk_size, int(self.item_count)))


def check_replicates(replicates: Any, seed: Any, max_hours: Any) -> None:
    """Raise JaxselError unless a user's `replicates`, `seed` and `max_hours` are valid."""
    check_count("replicates", replicates, 2, MAX_REPLICATE_COUNT)
    check_count("seed", seed, 0)
    check_number("max_hours", max_hours, 0, math.inf)


def map_replicates(
    function: ReplicateFunction,
    replicate_count: int,
    seconds_per_replicate: float,
    row_count: int,
    resources: Resources,
    max_hours: float = math.inf,
) -> list:
    """Return the concatenation of the lists that `function` yields for the chunks of `range(replicate_count)`.

    A replicate has `row_count` rows, and takes `seconds_per_replicate` on one core. Raises JaxselError if the job would
    take more than `max_hours` with `resources`.
    """
    core_count = estimate_core_count(False, resources.executor)
    hours = replicate_count * seconds_per_replicate / core_count / _SECONDS_PER_HOUR
    if hours > max_hours:
        raise JaxselError(
            f"{replicate_count:,} replicates would take about {hours:.3g} hours. Use fewer replicates or models, or to "
            f"run it anyway raise `max_hours` (now {max_hours:g}) to {math.ceil(hours)} or more."
        )
    chunk_size = _choose_chunk_size(int(replicate_count), seconds_per_replicate, row_count)
    return map_reduce(_ReplicateJob(function, replicate_count, chunk_size), resources) or []


def _choose_chunk_size(replicate_count: int, seconds_per_replicate: float, row_count: int) -> int:
    """Return the number of replicates in a chunk: all for a very short job, and otherwise a power of two."""
    is_short = replicate_count * seconds_per_replicate < _CHUNK_SECONDS
    if is_short and replicate_count * row_count <= _MAX_CHUNK_ENTRIES:
        return max(replicate_count, 1)
    size_limit = min(
        int(_CHUNK_SECONDS / seconds_per_replicate),
        _MAX_CHUNK_ENTRIES // int(row_count),
        math.ceil(replicate_count / _MIN_CHUNK_COUNT),
        _MAX_CHUNK_SIZE,
    )
    return 1 << (max(size_limit, 1).bit_length() - 1)
