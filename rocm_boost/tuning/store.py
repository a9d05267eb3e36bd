"""The folder that keeps results between processes.

Each stack has a file of its own, so a program never reads the results of other cards or versions.
Format 1 kept them all in `results.json`. That file is left as it is, and a stack's results are
copied from it when they are first needed.
"""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from rocm_boost import log
from rocm_boost.state import process
from rocm_boost.tuning import files, locks, results
from rocm_boost.tuning.files import StoreError
from rocm_boost.tuning.results import Key, Result, Stack

_LOCK_SECONDS = 10  # Writers hold the lock for milliseconds.

Results = dict[Key, Result]


class Store:
    """`load` and `update` raise StoreError. The rest serve programs, and warn once instead."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self._saved: dict[Stack, Results] = {}
        self._unsaved: defaultdict[Stack, Results] = defaultdict(dict)
        self._outdated: set[Stack] = set()
        self._from_format_1: dict[Stack, Results] = {}
        self._parsed: dict[Path, tuple[bytes, Results]] = {}
        self._patience = _LOCK_SECONDS

    @property
    def path(self) -> Path:
        if self.folder is None:
            raise StoreError("there is no home folder to keep results in; set ROCM_BOOST_HOME")
        return self.folder / "results"

    def file_of(self, stack: Stack) -> Path:
        return self.path / f"{results.digest(stack)}.json"

    def every_file(self) -> list[Path]:
        """Those that exist. A result in a later one replaces the same in an earlier one."""
        if self.folder is None:
            return []
        paths = (self._format_1_file, *sorted(self.path.glob("*.json")))
        return [path for path in paths if os.path.lexists(path)]

    def load(self) -> Results:
        """The results of every stack."""
        return {key: r for path in self.every_file() for key, r in self._read(path).items()}

    def update(self, entries: Iterable[Result]) -> None:
        """Add results, or replace those with the same key. An unreadable file is left alone."""
        by_stack: defaultdict[Stack, Results] = defaultdict(dict)
        for result in entries:
            by_stack[result.key.stack][result.key] = result
        with self.locked() as is_alone:
            for stack, new in by_stack.items():
                self._write(stack, self._read(self.file_of(stack)) | new, is_alone)

    @contextlib.contextmanager
    def locked(self) -> Iterator[bool]:
        """Keep other writers out. Yields False if those on other machines cannot be."""
        path = self.path
        with contextlib.ExitStack() as stack:
            try:
                path.mkdir(parents=True, exist_ok=True)
                works = stack.enter_context(locks.held(path.with_suffix(".lock"), self._patience))
                if not works and (local := locks.temporary_folder()):
                    name = f"rocm-boost-{results.digest(str(path))}.lock"
                    stack.enter_context(locks.held(local / name, self._patience))
            except (OSError, ValueError, locks.Busy) as error:
                if isinstance(error, locks.Busy):  # Its holder is suspended: wait only once.
                    self._patience = 0
                raise files.cannot_write(path, error) from error
            yield works

    def check_writable(self) -> None:
        """Raise StoreError if `update` could not work, without writing anything."""
        files.check_folder(self.path)
        for file in filter(files.is_read_only, self.path.glob("*.json")):
            raise StoreError(f"cannot write {file}: it is read-only")

    def all(self) -> Results:
        """For reports. It reads every file, so a program's calls never wait for it."""
        found: Results = {}
        for path in self.every_file():
            with _warning():
                found |= self._read(path)
        return found | {key: r for kept in self._unsaved.values() for key, r in kept.items()}

    def of(self, stack: Stack) -> Mapping[Key, Result]:
        if stack not in self._saved or stack in self._outdated:
            self._outdated.discard(stack)
            # Set in one step, or another thread would decide its calls on an empty store.
            self._saved[stack] = self._read_stack(stack)
        saved, unsaved = self._saved[stack], self._unsaved.get(stack)
        return saved | unsaved if unsaved else saved

    def get(self, key: Key) -> Result | None:
        return self.of(key.stack).get(key)

    def refresh(self) -> None:
        """Pick up what other processes have stored."""
        self._outdated.update(self._saved)

    def put(self, result: Result) -> None:
        unsaved = self._unsaved[result.key.stack]
        unsaved[result.key] = result
        with _warning():
            self.update([result])
            del unsaved[result.key]

    @property
    def _format_1_file(self) -> Path:
        return self.path.with_suffix(".json")

    def _read_stack(self, stack: Stack) -> Results:
        if self.folder is None:
            return {}
        if stack not in self._from_format_1:
            self._from_format_1[stack] = self._migrate(stack)
        with _warning():
            return self._from_format_1[stack] | self._read(self.file_of(stack))
        return self._saved.get(stack, self._from_format_1[stack])

    def _read(self, path: Path) -> Results:
        if not os.path.lexists(path):
            return {}
        data, (known, found) = files.read_bytes(path), self._parsed.get(path, (None, {}))
        if data != known:  # Parsing costs a hundred times more than reading.
            found = {result.key: result for result in files.parse(path, data)}
            self._parsed[path] = (data, found)
        return found

    def _write(self, stack: Stack, kept: Results, is_alone: bool) -> None:
        path = self.file_of(stack)
        # One draft name for all writers, so that killed ones leave no litter.
        data = files.write(
            path, kept.values(), draft=path.with_suffix(".tmp") if is_alone else None
        )
        self._parsed[path] = (data, kept)
        self._outdated.add(stack)

    def _migrate(self, stack: Stack) -> Results:
        """Copy the stack's format 1 results to its file. Returns them, in case that failed."""
        source, target, older = self._format_1_file, self.file_of(stack), {}
        receipt = target.with_suffix(".migrated")
        with _warning("It is ignored"), contextlib.suppress(OSError):
            # An older release may still be adding to it.
            version = f"{source.stat().st_size} {source.stat().st_mtime_ns}".encode()
            if not (target.exists() and receipt.exists() and receipt.read_bytes() == version):
                older = {result.key: result for result in files.read(source, stack)}
                with contextlib.suppress(StoreError), self.locked() as is_alone:
                    self._write(stack, older | self._read(target), is_alone)
                    receipt.write_bytes(version)
        return older


@contextlib.contextmanager
def _warning(
    outcome: str = "New trial results will last only as long as this process",
) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warn_once(("store", outcome), "%s. %s", error, outcome)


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
