"""Run a kernel compiled by JAX, or directly on NumPy.

A kernel is written once, against the array API that both libraries implement. Importing JAX and compiling take
seconds, so a job that NumPy finishes in less time never imports JAX.
"""

from __future__ import annotations

import math
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import numpy as np

from jaxsel.runtime.compilation_cache import compile_with_cache_repair
from jaxsel.runtime.devices import get_device, is_accelerator, scale_batch_size

Array: TypeAlias = Any  # a NumPy array, or a JAX array or tracer
Kernel: TypeAlias = Callable[..., Any]
State = TypeVar("State")
Blocks = TypeVar("Blocks", bound=tuple)

# For these small operations one Python thread per core is faster than XLA's threads, and the two would contend.
_CPU_COMPILER_OPTIONS: dict[str, Any] = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_prefer_vector_width": 512,
}
_MAX_ONE_HOT_SEGMENTS = 128  # up to this count, a matrix product is faster on an accelerator than atomic additions

_compilation_lock = threading.Lock()
_executables: dict[tuple, Any] = {}
_call_count_lock = threading.Lock()

kernel_call_counts: Counter[str] = Counter()
"""The number of executions of each compiled kernel in this process, on any thread, by the kernel's `__name__`.

NumPy calls are not counted. To observe a block of code, subtract a copy made before it:
`kernel_call_counts - counts_before` contains only the kernels that ran.
"""


def get_namespace(array: Array) -> Any:
    """Return `numpy` or `jax.numpy`, whichever `array` belongs to."""
    return array.__array_namespace__()


def fori_loop(count: int, step: Callable[[Any, State], State], state: State, like: Array) -> State:
    """Apply `state = step(index, state)` for each index below `count`, on the backend of `like`, without unrolling."""
    if isinstance(like, np.ndarray):
        for index in range(count):
            state = step(index, state)
        return state
    import jax

    return jax.lax.fori_loop(0, count, step, state) if count else state


def while_loop(condition: Callable[[State], Any], step: Callable[[State], State], state: State, like: Array) -> State:
    """Apply `state = step(state)` while `condition(state)` holds, on the backend of `like`."""
    if isinstance(like, np.ndarray):
        while condition(state):
            state = step(state)
        return state
    import jax

    return jax.lax.while_loop(condition, step, state)


def segment_sum(values: Array, segments: Array, count: int) -> Array:
    """Return `count` sums over the leading axis of `values`. Sum k has the entries i with `segments[i] == k`."""
    if isinstance(values, np.ndarray):
        width = math.prod(values.shape[1:])
        flat_indices = segments.astype(int)[:, None] * width + np.arange(width)
        return np.bincount(flat_indices.ravel(), values.ravel(), count * width).reshape(count, *values.shape[1:])
    import jax

    if is_accelerator() and count <= _MAX_ONE_HOT_SEGMENTS:
        return jax.numpy.tensordot(jax.nn.one_hot(segments, count, dtype=values.dtype, axis=0), values, 1)
    return jax.ops.segment_sum(values, segments, count, mode="promise_in_bounds")


def sum_blocks(blocks: Blocks, function: Callable[[Blocks], tuple[Array, ...]]) -> tuple[Array, ...]:
    """Return the sums of the outputs of `function` over the leading axis of `blocks`, a named tuple of arrays."""

    def evaluate_block(index: Any) -> tuple[Array, ...]:
        return function(blocks._make(array[index] for array in blocks))  # type: ignore[attr-defined]

    def add_block(index: Any, totals: tuple[Array, ...]) -> tuple[Array, ...]:
        return tuple(total + output for total, output in zip(totals, evaluate_block(index)))

    block_count = len(blocks[0])
    if block_count == 1 or isinstance(blocks[0], np.ndarray):
        totals = evaluate_block(0)
        for index in range(1, block_count):
            totals = add_block(index, totals)
        return totals
    import jax

    zeros = tuple(jax.numpy.zeros_like(output) for output in jax.eval_shape(evaluate_block, 0))
    return jax.lax.fori_loop(0, block_count, add_block, zeros)


def round_up_to_bucket(size: int, steps: int = 4) -> int:
    """Round `size` up to one of `steps` values per doubling, so that similar sizes share a compiled kernel."""
    next_power_of_two = 1 << max(size - 1, 1).bit_length()
    spacing = max(next_power_of_two // (2 * steps), 1)
    return -(-size // spacing) * spacing


def call_in_float64(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return a user's `function(*arguments)`, with any `jax.numpy` in it evaluated in float64.

    JAX is not imported unless the user's code imports it. Convert the result with `np.asarray` or `float` before
    any arithmetic, which JAX would do in float32 outside this call.
    """
    if "jax" not in sys.modules:
        result = function(*arguments)
        if "jax" not in sys.modules:
            return result
        # The function imported JAX in its body, so that first result may have float32 precision.
    import jax

    with jax.enable_x64(True):
        return function(*arguments)


def enable_disk_cache(directory: str | os.PathLike[str] | None = None) -> None:
    """Keep compiled kernels on disk, so that later processes skip the compilation.

    This changes JAX's settings for the whole process. A cache directory that JAX already has is kept; otherwise
    the default is `jaxsel` in the user's cache folder.
    """
    from platformdirs import user_cache_dir

    settings = {
        "jax_compilation_cache_dir": os.fspath(directory or user_cache_dir("jaxsel")),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    jax = sys.modules.get("jax")
    if jax is None:  # JAX reads these environment variables when it is imported
        if directory or "JAX_COMPILATION_CACHE_DIR" not in os.environ:
            os.environ.update({name.upper(): str(value) for name, value in settings.items()})
    elif directory or not jax.config.jax_compilation_cache_dir:
        for name, value in settings.items():
            jax.config.update(name, value)


def run_kernel(kernel: Kernel, batches: tuple, shared: tuple = (), *, compiled: bool, **static: Any) -> Any:
    """Call `kernel(*batch, *shared, **static)` on each slice of the leading axis of `batches`, and stack the results.

    With `compiled`, the values of `static` are compile-time constants, and the results stay on their device until
    `np.asarray` fetches them.
    """
    if not compiled:
        with np.errstate(all="ignore"):  # as in compiled code, NaN or infinity in the outputs marks a failed model
            results = [kernel(*batch, *shared, **static) for batch in zip(*batches)]
        return tuple(np.stack(parts) if len(parts) > 1 else parts[0][None] for parts in zip(*results))
    import jax

    with _override_jax_settings():
        outputs = _get_executable(kernel, batches, shared, static)(batches, shared)
    _count_call(static["inner"] if kernel is _call_with_model_axis_last else kernel)
    if jax.config.jax_transfer_guard_device_to_host in (None, "allow"):  # type: ignore[attr-defined]
        return outputs
    with jax.transfer_guard("allow"):  # the user's guard would reject the caller's `np.asarray`
        return jax.device_get(outputs)


def _count_call(kernel: Kernel) -> None:
    with _call_count_lock:
        kernel_call_counts[getattr(kernel, "__name__", type(kernel).__name__)] += 1


@contextmanager
def _override_jax_settings() -> Iterator[None]:
    """Apply the JAX settings that kernels require to the current thread, whatever the user has configured."""
    import jax

    with (
        jax.enable_x64(True),
        jax.default_device(get_device()),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.debug_nans(False),  # NaN and infinity mark failed models and padding
        jax.debug_infs(False),
        jax.disable_jit(False),
        jax.no_tracing(False),
        jax.transfer_guard("allow"),
    ):
        yield


def _get_executable(kernel: Kernel, batches: tuple, shared: tuple, static: dict[str, Any]) -> Any:
    """Return the executable of `kernel` for these arguments and this thread's device, compiling it on first use."""
    import jax

    arrays, tree_structure = jax.tree.flatten((batches, shared))
    array_types = ((array.shape, array.dtype) for array in arrays)
    signature = (kernel, get_device(), tree_structure, *array_types, *static.items())
    if signature not in _executables:
        with _compilation_lock:  # threads that need the same executable wait for one compilation
            if signature not in _executables:
                _executables[signature] = _compile(kernel, batches, shared, static)
    return _executables[signature]


def jit_kernel(kernel: Kernel, static: dict[str, Any]) -> Any:
    """Return a jitted function of `(batches, shared)` that calls `kernel` with `static` as `run_kernel` does."""
    import jax

    def mapped(batches: tuple, shared: tuple) -> Any:  # `compilation_cache` finds its entries by this name
        return jax.lax.map(lambda batch: tuple(kernel(*batch, *shared, **static)), batches)

    return jax.jit(mapped)


def _compile(kernel: Kernel, batches: tuple, shared: tuple, static: dict[str, Any]) -> Any:
    import jax

    with jax.default_matmul_precision("highest"):  # GPUs would otherwise round float32 products to TF32
        lowered = jit_kernel(kernel, static).lower(batches, shared)
        options = {} if is_accelerator() else _CPU_COMPILER_OPTIONS
        return compile_with_cache_repair(lambda: lowered.compile(options))


def reshape_to_batches(array: np.ndarray, batch_count: int, batch_size: int) -> np.ndarray:
    """Reshape the leading axis of `array` to `(batch_count, batch_size)`, padding with copies of its last entry."""
    padded_length = batch_count * batch_size
    if len(array) < padded_length:
        array = array[np.minimum(np.arange(padded_length), len(array) - 1)]
    return array.reshape(batch_count, batch_size, *array.shape[1:])


def map_kernel(
    kernel: Kernel, per_model: tuple, shared: tuple, lanes: int, steps: int = 1, *, compiled: bool, **static: Any
) -> tuple[np.ndarray, ...]:
    """Apply `kernel` to any number of models, whose axis is first in the `per_model` arrays and in the results.

    `kernel` receives `lanes` models at a time, on its last axis, followed by `shared` and `static`. If `compiled`,
    one execution processes `steps` such batches in sequence, so that every execution has the same shapes.
    """
    if not compiled:
        steps = 1
    elif lanes > 1 and is_accelerator():  # small batches only serve to fit a CPU's cache
        lanes = scale_batch_size(lanes * steps)
        steps = 1

    model_count = len(per_model[0])
    models_per_call = lanes * steps
    static |= {"inner": kernel, "per_model_count": len(per_model)}
    call_outputs = []
    for start in range(0, model_count, models_per_call):
        batch_size = lanes if compiled else min(lanes, model_count - start)
        stop = start + models_per_call
        batches = tuple(reshape_to_batches(array[start:stop], steps, batch_size) for array in per_model)
        call_outputs.append(run_kernel(_call_with_model_axis_last, batches, shared, compiled=compiled, **static))
    return tuple(_concatenate_batches(parts)[:model_count] for parts in zip(*call_outputs))


def _concatenate_batches(parts: tuple[Array, ...]) -> np.ndarray:
    """Merge the two leading axes of each of `parts`, and concatenate them on the host."""
    arrays = [np.asarray(part).reshape(len(part) * part.shape[1], *part.shape[2:]) for part in parts]
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _call_with_model_axis_last(*arrays: Any, inner: Kernel, per_model_count: int, **static: Any) -> tuple[Array, ...]:
    """Call `inner` with the leading axis of the first `per_model_count` arrays moved last, and move it back."""
    transposed = (array.transpose(*range(1, array.ndim), 0) for array in arrays[:per_model_count])
    outputs = inner(*transposed, *arrays[per_model_count:], **static)
    return tuple(output.transpose(output.ndim - 1, *range(output.ndim - 1)) for output in outputs)
