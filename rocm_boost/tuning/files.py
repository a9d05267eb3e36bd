"""Reads and writes one file of results. Every failure is a StoreError."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

from rocm_boost.documents import BadDocument
from rocm_boost.tuning import formats
from rocm_boost.tuning.results import Result, Stack

_REPLACE_TRIES = 10


class StoreError(Exception):
    """The store could not be read or written. The message names the file and the cause."""


def read(path: Path, stack: Stack | None = None) -> list[Result]:
    """All its results, or those of one stack."""
    return parse(path, read_bytes(path), stack)


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(formats.MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise StoreError(f"cannot read {path}: {_cause(error)}") from error


def parse(path: Path, data: bytes, stack: Stack | None = None) -> list[Result]:
    try:
        return formats.loads(data, stack)
    except BadDocument as error:
        raise StoreError(f"cannot use {path}: {error}") from None


def write(path: Path, entries: Iterable[Result], *, draft: Path | None = None) -> bytes:
    """Replace the file in one step, so that a reader or a crash never meets half of it."""
    draft = draft or path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        if is_read_only(path):  # Renaming would succeed: it needs permission on the folder alone.
            raise PermissionError("it is read-only")
        data = formats.dumps(entries).encode()
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        replace(draft, path)
    except (OSError, ValueError) as error:
        if os.path.isfile(draft):
            draft.unlink()
        raise cannot_write(path, error) from error
    return data


def cannot_write(path: Path, error: Exception) -> StoreError:
    return StoreError(f"cannot write {path}: {_cause(error)}")


def check_folder(path: Path) -> None:
    """Raise StoreError unless it is a writable folder, or can be made."""
    nearest = next((each for each in (path, *path.parents) if os.path.lexists(each)), path)
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK)):
        raise StoreError(f"cannot write {path}: {nearest} is not a writable folder")
    with contextlib.suppress(OSError):
        # Some network file systems report no sizes at all.
        if (disk := shutil.disk_usage(nearest)).total and not disk.free:
            raise StoreError(f"cannot write {path}: the disk is full")


def is_read_only(path: Path) -> bool:
    return path.exists() and not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222)


def replace(draft: Path, path: Path) -> None:
    for _ in range(_REPLACE_TRIES):
        try:
            draft.replace(path)
        except PermissionError:  # Windows refuses while a reader has the file open.
            time.sleep(0.02)
        else:
            return
    draft.replace(path)


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
