"""The CPU cores and accelerators that kernels run on. JAX is imported only when a device is needed."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

Result = TypeVar("Result")

_THREADS_PER_ACCELERATOR = 4  # one thread occupies the device while the others prepare inputs and read outputs
_REFERENCE_MEMORY_BYTES = 2**36  # batch sizes are specified for a device with this much memory
_FULL_BATCH_MEMORY_BYTES = _REFERENCE_MEMORY_BYTES * 2 // 3  # a device with more than this gets unscaled batches
_MAX_OUT_OF_MEMORY_RETRIES = 16

_thread_state = threading.local()
_out_of_memory_count = 0  # each out-of-memory error halves all later batches in this process


def count_cores() -> int:
    """Return the number of CPU cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@cache
def _get_local_devices() -> list[Any]:
    import jax

    return jax.local_devices()


def _has_local_accelerator() -> bool:
    return _get_local_devices()[0].platform != "cpu"


def is_accelerator() -> bool:
    """Return whether kernels run on an accelerator, or the value that `override_platform` set on this thread."""
    override = getattr(_thread_state, "accelerator_override", None)
    return _has_local_accelerator() if override is None else override


@contextmanager
def override_platform(accelerator: bool | None) -> Iterator[None]:
    """Make `is_accelerator` return `accelerator` on this thread, to plan for remote workers. None has no effect."""
    _thread_state.accelerator_override = accelerator
    try:
        yield
    finally:
        _thread_state.accelerator_override = None


def count_threads() -> int:
    """Return the number of threads that saturates the local devices, or the core count if none is in use yet."""
    if _get_local_devices.cache_info().currsize == 0:
        return count_cores()
    device_count = len(_get_local_devices())
    thread_count = count_cores()
    if is_accelerator():
        thread_count = min(thread_count, _THREADS_PER_ACCELERATOR * device_count)
    return max(thread_count, device_count)


def assign_device(thread_index: int) -> None:
    """Make this thread use the device with index `thread_index` modulo the number of devices."""
    _thread_state.thread_index = thread_index


def get_device() -> Any:
    """Return the JAX device that is assigned to this thread, which is the first by default."""
    local_devices = _get_local_devices()
    return local_devices[getattr(_thread_state, "thread_index", 0) % len(local_devices)]


@cache
def _get_device_memory_bytes() -> int:
    memory_stats = _get_local_devices()[0].memory_stats() or {}
    return memory_stats.get("bytes_limit", _REFERENCE_MEMORY_BYTES)


def scale_batch_size(reference_size: int) -> int:
    """Scale the power of two `reference_size` to this device's memory, and halve it for each out-of-memory error."""
    memory_ratio = _FULL_BATCH_MEMORY_BYTES // _get_device_memory_bytes()
    halving_count = memory_ratio.bit_length() + _out_of_memory_count
    return max(reference_size >> halving_count, 1)


def retry_on_out_of_memory(function: Callable[[], Result]) -> Result:
    """Return `function()`, and call it again with halved batch sizes whenever the device runs out of memory."""
    global _out_of_memory_count
    while True:
        count_before_call = _out_of_memory_count
        try:
            return function()
        except RuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error) or count_before_call >= _MAX_OUT_OF_MEMORY_RETRIES:
                raise
            # Threads that fail at the same batch size halve it once in total.
            _out_of_memory_count = max(_out_of_memory_count, count_before_call + 1)


def describe_devices() -> dict[str, str]:
    """Return the JAX version, platform, core and thread counts and accelerators, by display label."""
    import jax

    local_devices = _get_local_devices()
    platform = local_devices[0].platform
    description = {
        "JAX": jax.__version__,
        "Platform": platform,
        "Cores": str(count_cores()),
        "Threads": str(count_threads()),
    }
    if platform != "cpu":
        for device in local_devices:
            memory_gib = device.memory_stats()["bytes_limit"] / 2**30
            description[f"Device {device.id}"] = f"{device.device_kind}, {memory_gib:.0f} GiB usable"
    return description
