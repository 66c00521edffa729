"""Store a search's progress in a file, so that the same call resumes it."""

from __future__ import annotations

import json
import os
import secrets
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxsel.errors import JaxselError
from jaxsel.fitting.problem import FALLBACK_QUADRATURE_POINTS, Problem
from jaxsel.search.accumulator import SearchAccumulator
from jaxsel.search.exhaustive.checkpoint_format import (
    FORMAT_NAME,
    FORMAT_VERSION,
    decode_accumulator,
    decode_layout,
    encode_accumulator,
    encode_layout,
)
from jaxsel.search.exhaustive.checkpoint_identity import Identity
from jaxsel.search.exhaustive.plan import ChunkLayout

_MIN_SAVE_INTERVAL_SECONDS = 2.0
_MIN_WORK_TO_SAVE_RATIO = 4  # of their durations, so that saving takes at most a fifth of the time
_DAMAGED_FILE_ERRORS = (OSError, zipfile.BadZipFile, ValueError, KeyError, TypeError, EOFError, RuntimeError)


class QuadratureCheckpoint(Exception):
    """The checkpoint is of the same search, after quadrature replaced its Laplace approximation."""


class Checkpoint:
    """The merged `result` of a search's first `done` chunks.

    If `path` is None, it is only held in memory and `build_identity` is not called. An existing file is loaded.
    """

    def __init__(
        self, path: str | os.PathLike[str] | None, problem: Problem, build_identity: Callable[[], Identity]
    ) -> None:
        self.path = None if path is None else Path(path).expanduser()
        self.done = 0
        self.result: SearchAccumulator | None = None
        self.layout: ChunkLayout | None = None
        self._chunk_count: int | None = None
        self._saved_chunk_count = 0
        self._next_save_time = 0.0
        if self.path is None:
            return
        scaling = problem.scaling
        self._basis = np.eye(len(scaling.scale)) if scaling.basis is None else scaling.basis
        self._identity = build_identity()
        if self.path.exists():
            self._load(self.path, problem)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.done > self._saved_chunk_count:
            self._save()

    @property
    def is_finished(self) -> bool:
        return self.done == self._chunk_count

    def begin(self, layout: ChunkLayout, chunk_count: int) -> None:
        """Save `layout` and `chunk_count` at once, so that an unwritable path fails before any model is fitted."""
        self.layout = layout
        self._chunk_count = chunk_count
        self._save()

    def record(self, done: int, result: SearchAccumulator) -> None:
        """Store `result`, the accumulator of the first `done` chunks, and save it if the interval has elapsed."""
        self.done, self.result = done, result
        if time.monotonic() >= self._next_save_time:
            self._save()

    def _save(self) -> None:
        if self.path is None:
            return
        assert self.layout is not None
        start_time = time.monotonic()
        self._saved_chunk_count = self.done
        header = {
            "format": FORMAT_NAME,
            "version": FORMAT_VERSION,
            "done": self.done,
            "chunks": self._chunk_count,
            "identity": self._identity.encode(),
            **encode_layout(self.layout),
        }
        header_bytes = json.dumps(header, default=lambda array: array.tolist()).encode()
        arrays = {"header": np.frombuffer(header_bytes, np.uint8), **encode_accumulator(self.result, self._basis)}
        try:
            _write_archive_atomically(self.path.resolve(), arrays)
        except OSError as error:
            raise JaxselError(
                f"Cannot write the checkpoint {self.path}: {error.strerror or error}. "
                "What it held is intact, and the same call resumes from there."
            ) from error
        end_time = time.monotonic()
        interval = max(_MIN_SAVE_INTERVAL_SECONDS, _MIN_WORK_TO_SAVE_RATIO * (end_time - start_time))
        self._next_save_time = end_time + interval

    def _load(self, path: Path, problem: Problem) -> None:
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                arrays = dict(archive)
            header = json.loads(arrays["header"].tobytes())
            if not self._should_resume(header, problem):
                return
            self.layout = decode_layout(header)
            self.result = decode_accumulator(arrays, self._basis)
            self.done = header["done"]
            self._chunk_count = header["chunks"]
            self._saved_chunk_count = self.done
        except JaxselError:
            raise
        except _DAMAGED_FILE_ERRORS as error:
            raise self._create_load_error(f"is damaged, or is not a checkpoint ({error})") from error

    def _should_resume(self, header: dict[str, Any], problem: Problem) -> bool:
        """Return whether to resume from `header` or to replace the file. Raises if it belongs to another search."""
        if (header["format"], header["version"]) != (FORMAT_NAME, FORMAT_VERSION):
            raise self._create_load_error(
                f"has format version {header['version']}, and this jaxsel reads version {FORMAT_VERSION}"
            )
        stored = Identity.decode(header["identity"])
        mismatched_key = self._identity.find_mismatch(stored)
        if mismatched_key is not None:
            raise self._create_load_error(f"was made with another {mismatched_key}")
        if stored.quadrature_points == self._identity.quadrature_points:
            return True
        if problem.options.is_quadrature_fallback and stored.quadrature_points == 1:
            return False  # the file holds the results of the Laplace approximation that failed
        if problem.allows_quadrature_fallback and stored.quadrature_points == FALLBACK_QUADRATURE_POINTS:
            raise QuadratureCheckpoint
        raise self._create_load_error("was made with another `quadrature_points`")

    def _create_load_error(self, reason: str) -> JaxselError:
        return JaxselError(f"The checkpoint {self.path} {reason}. It is untouched; give another path, or remove it.")


def _write_archive_atomically(path: Path, arrays: dict[str, Any]) -> None:
    """Replace `path` by an `.npz` archive of `arrays`, with the permissions of any existing file."""
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        temporary_path.touch(path.stat().st_mode if path.exists() else 0o666)
        with temporary_path.open("wb") as file:
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
