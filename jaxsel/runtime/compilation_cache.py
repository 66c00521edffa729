"""Repair of JAX's persistent compilation cache.

JAX writes an entry in place and never overwrites one, so a kill or a full disk leaves a truncated entry that every
later process warns about and compiles again.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

_ENTRY_PATTERN = "jit_mapped-*-cache"  # JAX names an entry after the function that `backend.jit_kernel` compiles
_RAISE_OPTION = "jax_raise_persistent_cache_errors"


def compile_with_cache_repair(compile_kernel: Callable[[], Any]) -> Any:
    """Return `compile_kernel()`, and replace its cache entry if that is corrupt. Calls must not overlap."""
    import jax

    cache_directory = jax.config.values["jax_compilation_cache_dir"]
    if not cache_directory:
        return compile_kernel()
    previous_setting = getattr(jax.config, _RAISE_OPTION)
    jax.config.update(_RAISE_OPTION, True)
    try:
        return compile_kernel()
    except Exception:  # the error type depends on the codec; an error with another cause recurs in the second attempt
        _delete_corrupt_entries(Path(cache_directory))
    finally:
        jax.config.update(_RAISE_OPTION, previous_setting)
    return compile_kernel()


def _delete_corrupt_entries(cache_directory: Path) -> None:
    """Delete jaxsel's entries in `cache_directory` that do not decompress. JAX's error does not name the entry."""
    from jax._src.compilation_cache import decompress_executable

    for entry in cache_directory.glob(_ENTRY_PATTERN):
        try:
            decompress_executable(entry.read_bytes())
        except Exception:
            with suppress(OSError):  # the directory is read-only, or another process deleted the entry first
                entry.unlink()
