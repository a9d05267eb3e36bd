"""The records on disk. Each process has a file of its own, so none waits for a lock."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from pathlib import Path

from rocm_boost.runs import record
from rocm_boost.runs.record import Record
from rocm_boost.tuning import files, store

MAX_RUNS = 20
MAX_PROCESSES = 64
"""Of one run."""
MAIN = "0" * 8
"""In a file's name, for the process that named the run. Any other has a random token."""

_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{8}\.(json|tmp)")


def path() -> Path | None:
    home = store.current().folder
    return home and home / "runs"


def file_of(folder: Path, run: str, token: str) -> Path:
    return folder / f"{run}-{token}.json"


def run_of(file: Path) -> str:
    return file.name.partition("-")[0]


def is_main(file: Path) -> bool:
    return file.stem.endswith(f"-{MAIN}")


def write(file: Path, entry: Record) -> None:
    """In one step, so that a kill leaves the earlier record whole. Raises OSError."""
    draft = file.with_suffix(".tmp")
    file.parent.mkdir(parents=True, exist_ok=True)
    data = record.dumps(entry)
    try:
        # Unbuffered, or a child that is forked just now would write the same bytes again.
        with draft.open("wb", buffering=0) as stream:
            if stream.write(data) != len(data):
                raise OSError("the disk is full")
        files.replace(draft, file)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def read(file: Path) -> Record:
    """Raises OSError or BadDocument."""
    with file.open("rb") as stream:
        return record.loads(stream.read(record.MAX_BYTES + 1))


def by_run(folder: Path) -> dict[str, list[Path]]:
    """Our files and nobody else's, by their run's id. The latest come first. Raises OSError."""
    found = []
    for file in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another process has pruned it.
            if _NAME.fullmatch(file.name) and file.is_file():
                found.append((file.stat().st_mtime_ns, file))
    runs = defaultdict(list)
    for _, file in sorted(found, reverse=True):
        runs[run_of(file)].append(file)
    return runs


def prune(own: Path) -> None:
    """Remove the oldest records beside this one."""
    runs, own_run = by_run(own.parent), run_of(own)
    # Its own comes first, since other files may carry the times of a clock that was wrong.
    for place, run in enumerate(sorted(runs, key=lambda run: run != own_run)):
        main_first = sorted(runs[run], key=lambda file: not is_main(file))
        for file in main_first[MAX_PROCESSES if place < MAX_RUNS else 0 :]:
            with contextlib.suppress(OSError):
                file.unlink()
