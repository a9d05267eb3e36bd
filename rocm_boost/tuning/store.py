"""The file that keeps results between processes."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from rocm_boost import log
from rocm_boost.state import process
from rocm_boost.tuning import results
from rocm_boost.tuning.results import BadResults, Key, Result

_LOCK_SECONDS = 10  # Writers hold the lock for milliseconds.
_REPLACE_TRIES = 10


class StoreError(Exception):
    """The store could not be read or written. The message names the file and the cause."""


def read_file(path: Path) -> list[Result]:
    return _parse(path, _read_bytes(path))


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(results.MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise StoreError(f"cannot read {path}: {_cause(error)}") from error


def _parse(path: Path, data: bytes) -> list[Result]:
    try:
        return results.loads(data)
    except BadResults as error:
        raise StoreError(f"cannot use {path}: {error}") from None


def write_file(path: Path, entries: Iterable[Result], *, draft: Path | None = None) -> bytes:
    """Replace the file in one step, so that a reader or a crash never meets half of it."""
    draft = draft or path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        if _is_read_only(path):  # Renaming would succeed: it needs permission on the folder alone.
            raise PermissionError("it is read-only")
        data = results.dumps(entries).encode()
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        _replace(draft, path)
    except (OSError, ValueError) as error:
        if os.path.isfile(draft):
            draft.unlink()
        raise StoreError(f"cannot write {path}: {_cause(error)}") from error
    return data


def _is_read_only(path: Path) -> bool:
    return path.exists() and not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222)


def _replace(draft: Path, path: Path) -> None:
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


class Store:
    """`load` and `update` raise StoreError. The rest serve programs, and warn once instead."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self._saved: dict[Key, Result] | None = None
        self._unsaved: dict[Key, Result] = {}
        self._parsed: tuple[bytes | None, dict[Key, Result]] = (None, {})
        self._patience = _LOCK_SECONDS

    @property
    def path(self) -> Path:
        if self.folder is None:
            raise StoreError("there is no home folder to keep results in; set ROCM_BOOST_HOME")
        return self.folder / "results.json"

    def load(self) -> dict[Key, Result]:
        if self.folder is None or not os.path.lexists(self.path):
            return {}
        data, (known, found) = _read_bytes(self.path), self._parsed
        if data != known:  # Parsing costs a hundred times more than reading.
            found = {result.key: result for result in _parse(self.path, data)}
            self._parsed = (data, found)
        return dict(found)

    @contextlib.contextmanager
    def locked(self) -> Iterator[Path]:
        """Yield the file's path, while no other writer is at work."""
        from filelock import FileLock

        path = self.path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock"), timeout=self._patience):
                yield path
        except (OSError, ValueError, NotImplementedError) as error:
            if isinstance(error, TimeoutError):  # Its holder is suspended: wait for it only once.
                self._patience = 0
            raise StoreError(f"cannot write {path}: {_cause(error)}") from error

    def update(self, entries: Iterable[Result]) -> None:
        """Add results, or replace those with the same key. An unreadable file is left alone."""
        with self.locked() as path:
            merged = self.load() | {result.key: result for result in entries}
            # One draft name for all writers, so that killed ones leave no litter.
            data = write_file(path, merged.values(), draft=path.with_suffix(".tmp"))
        self._saved, self._parsed = merged, (data, merged)

    def check_writable(self) -> None:
        """Raise StoreError if `update` could not work, without writing anything."""
        path = self.path
        nearest = next((folder for folder in path.parents if os.path.lexists(folder)), path.parent)
        if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK)):
            raise StoreError(f"cannot write {path}: {nearest} is not a writable folder")
        if _is_read_only(path):
            raise StoreError(f"cannot write {path}: it is read-only")

    def all(self) -> dict[Key, Result]:
        if self._saved is None:
            self.refresh()
        return (self._saved or {}) | self._unsaved

    def get(self, key: Key) -> Result | None:
        if self._saved is None:
            self.refresh()
        return self._unsaved.get(key) or (self._saved or {}).get(key)

    def refresh(self) -> None:
        """Pick up what other processes have stored."""
        try:
            self._saved = self.load()
        except Exception as error:
            self._saved = self._saved or {}
            _warn(error)

    def put(self, result: Result) -> None:
        try:
            self.update([result])
            self._unsaved.pop(result.key, None)
        except Exception as error:
            self._unsaved[result.key] = result
            _warn(error)


def _warn(error: Exception) -> None:
    log.warn_once("store", "%s. New trial results will last only as long as this process", error)


def default_folder(home: str | None) -> Path | None:
    if home:
        return Path(os.path.abspath(os.path.expanduser(home)))
    import platformdirs

    try:
        folder = platformdirs.user_cache_path("rocm-boost", appauthor=False)
    except (OSError, RuntimeError, KeyError, ValueError):
        return None
    return folder if folder.is_absolute() else None  # Without a home, "~" stays unexpanded.


def current() -> Store:
    home = process.settings.home
    return process.stores.get(home) or process.stores.setdefault(home, Store(default_folder(home)))
