"""Validate output paths, and write files atomically."""

from __future__ import annotations

import os
import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from jaxsel.errors import JaxselError

OutputPath: TypeAlias = str | os.PathLike[str]

REPORT_SUFFIXES = (".html", ".htm")
_DEFAULT_FILE_MODE = 0o666  # before the umask
_TEMPORARY_NAME_BYTES = 8


def check_output_path(path: OutputPath, suffixes: Collection[str]) -> Path:
    """Return `path` with `~` expanded. Raise `JaxselError` unless it is writable and has one of `suffixes`."""
    path = Path(path).expanduser()
    if path.suffix.lower() not in suffixes:
        raise JaxselError(f"Cannot write {path}: its name must end in one of {', '.join(suffixes)}.")
    with _translate_os_errors(path):
        directory = path.resolve().parent
        if path.is_dir() or not (directory.is_dir() and os.access(directory, os.W_OK)):
            raise JaxselError(f"Cannot write {path}: it is a directory, or its directory is missing or read-only.")
        if path.exists() and not os.access(path, os.W_OK):
            raise JaxselError(f"Cannot write {path}: it is read-only.")
    return path


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` with the same permissions if the block succeeds."""
    target_path = path.resolve()
    temporary_path = target_path.with_name(f".{secrets.token_hex(_TEMPORARY_NAME_BYTES)}.tmp")
    with _translate_os_errors(path):
        try:
            temporary_path.touch(target_path.stat().st_mode if target_path.exists() else _DEFAULT_FILE_MODE)
            yield temporary_path
            temporary_path.replace(target_path)
        finally:
            temporary_path.unlink(missing_ok=True)


@contextmanager
def _translate_os_errors(path: Path) -> Iterator[None]:
    """Raise any `OSError` of the block as a `JaxselError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise JaxselError(f"Cannot write {path}: {error.strerror or error}.") from error
