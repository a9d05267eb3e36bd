"""The last few programs, each added up from the records of its processes."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from rocm_boost import settings
from rocm_boost.dispatch.patch import SPEED_UP
from rocm_boost.documents import BadDocument
from rocm_boost.runs import folder
from rocm_boost.runs.record import OBSTACLES, PatchUse, Record
from rocm_boost.state import process
from rocm_boost.tuning import files
from rocm_boost.tuning.files import StoreError


def describe(*, is_remote: bool) -> dict[str, Any]:
    """The keys `runs` and `record` of a report."""
    if is_remote:
        return {"runs": [], "record": None}
    where, problems = folder.path(), list[str]()
    is_on = settings.RUNS not in process.settings.disabled
    if where is None:
        problems.append("there is no home folder to keep it in; set ROCM_BOOST_HOME")
    elif is_on:
        try:
            files.check_folder(where)
        except StoreError as error:
            problems.append(str(error))
    found = [] if where is None else _read(where, problems)
    found.sort(key=lambda records: -max(each.updated for each in records.values()))
    return {
        "runs": [_run(records) for records in found[: folder.MAX_RUNS]],
        "record": {"path": where and str(where), "on": is_on, "error": next(iter(problems), None)},
    }


def _read(where: Path, problems: list[str]) -> list[dict[Path, Record]]:
    runs: dict[str, dict[Path, Record]] = defaultdict(dict)
    try:
        listed = folder.by_run(where)
    except FileNotFoundError:
        listed = {}
    except OSError as error:
        listed = {}
        problems.append(f"cannot read {where}: {error.strerror}")
    for run, paths in listed.items():
        for file in (path for path in paths if path.suffix == ".json"):
            try:
                with contextlib.suppress(FileNotFoundError):  # A program has just pruned it.
                    record = folder.read(file)
                    runs[run][file] = record
            except (OSError, BadDocument) as error:
                cause = getattr(error, "strerror", error)
                problems.append(f"left out {file}, which you may delete: {cause}")
    if (own := process.recorder) and own.file and own.file.parent == where:
        runs[folder.run_of(own.file)][own.file] = own.record()  # Its file may be seconds behind.
    return list(runs.values())


def _run(by_file: Mapping[Path, Record]) -> dict[str, Any]:
    records = sorted(by_file.values(), key=lambda record: record.started)
    # A main process that leaves the GPU to its workers has no record.
    main = [record for file, record in by_file.items() if folder.is_main(file)] or records
    uses = defaultdict(list)
    for use in (use for record in records for use in record.patches):
        uses[use.name].append(use)
    patches = [_patch(each) for each in uses.values()]
    is_boosted = any(patch["calls"] and patch["kind"] == SPEED_UP for patch in patches)
    return {
        "program": records[0].program,
        "started": _date(records[0].started),
        "updated": _date(max(record.updated for record in records)),
        "ended": any(record.ended for record in main),
        "processes": len(records),
        "archs": _union(record.archs for record in records),
        "simulated": any(record.simulated for record in records),
        "disabled": _union(record.disabled for record in records),
        "estimated_seconds_saved": _saved([use for each in uses.values() for use in each]),
        "trial_seconds": round(sum(record.trial_seconds for record in records), 3),
        "patches": patches,
        "reasons": [] if is_boosted else _reasons(records),
    }


def _patch(uses: Sequence[PatchUse]) -> dict[str, Any]:
    applied = any(use.applied for use in uses)
    return {
        "name": uses[0].name,
        "kind": max(uses, key=lambda use: use.calls).kind,
        "applied": applied,
        "calls": sum(use.calls for use in uses),
        "graph_calls": sum(use.graph_calls for use in uses),
        "estimated_calls": sum(use.estimated_calls for use in uses),
        "estimated_seconds_saved": _saved(uses),
        "speedup": max((use.speedup for use in uses if use.speedup), default=None),
        "failure": next((use.failure for use in uses if use.failure), None),
        "reason": None if applied else next((use.reason for use in uses if use.reason), None),
    }


def _saved(uses: Sequence[PatchUse]) -> float | None:
    has_estimate = any(use.estimated_calls for use in uses)
    return round(sum(use.saved_seconds for use in uses), 6) if has_estimate else None


def _reasons(records: Sequence[Record]) -> list[str]:
    """Why no speed-up took a call."""
    met = {kind: text for record in records[::-1] for kind, text in record.obstacles.items()}
    return [met[kind] for kind in OBSTACLES if kind in met] or ["no call came that one could take"]


def _union(lists: Iterable[Iterable[str]]) -> list[str]:
    return sorted({name for names in lists for name in names})


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="seconds")
