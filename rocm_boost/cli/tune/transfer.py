"""`tune --export`, `--import` and `--reset`. Each says what it did, or raises StoreError."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from rocm_boost import registry
from rocm_boost.dispatch.site import VARIABLES_SITE
from rocm_boost.hardware.devices import Device
from rocm_boost.patches import PATCHES
from rocm_boost.report import measurements
from rocm_boost.tuning import files, store
from rocm_boost.tuning.files import StoreError
from rocm_boost.tuning.results import STOCK, Candidate, Result


def export(path: Path) -> str:
    kept = store.current()
    # The file is replaced by renaming, which would put it in place of a link or a device.
    target = Path(os.path.realpath(path))
    own = kept.folder and Path(os.path.realpath(kept.path))
    if own and (target.parent == own or target in (own, own.with_suffix(".json"))):
        raise StoreError(f"cannot export to {path}: that is the store itself")
    if os.path.exists(path) and not os.path.isfile(path):
        raise StoreError(f"cannot export to {path}: it is not a regular file")
    found = kept.load()
    files.write(target, found.values())
    return f"Exported {_count(len(found))} to {path}."


def import_(path: Path, find_gpus: Callable[[], Sequence[Device]]) -> str:
    offered = files.read(path)
    for number, result in enumerate(offered, 1):
        if cause := _invalid(result):
            raise StoreError(f"cannot use {path}: result {number}: {cause}")
    keys = {result.key for result in offered}
    kept = store.current()
    own = kept.load()
    # What was measured here wins, and so does what went wrong here.
    new = {
        result.key: result.noting(*own[result.key].timings) if result.key in own else result
        for result in offered
        if result.key not in own or own[result.key].choice is None
    }
    kept.update(new.values())
    lines = [f"Imported {_count(len(new))} from {path}."]
    if len(keys) > len(new):
        lines.append(f"Kept this machine's own for {_count(len(keys) - len(new))} in the file.")
    if keys:
        applying = sum(result.key in keys for result in measurements.holding_for(find_gpus()))
        lines.append(f"Measured on this card and these versions: {applying} of {len(keys)}.")
        if applying < len(keys):
            lines.append("The others are stored, and not applied.")
    return "\n".join(lines)


def reset() -> str:
    kept = store.current()
    if not kept.every_file():
        return "Nothing is stored."
    removed, lines = set(), []
    with kept.locked():
        try:
            for path in kept.every_file():
                try:
                    removed |= {result.key for result in files.read(path)}
                except StoreError as problem:
                    lines.append(f"Set a file aside as {_set_aside(path, kept.path)} ({problem}).")
                else:
                    path.unlink()
            for pattern in ("*.running", "*.migrated"):
                for path in kept.path.glob(pattern):
                    path.unlink()
        except OSError as error:
            raise files.cannot_write(path, error) from error
    return "\n".join([*lines, f"Removed {_count(len(removed))} from {kept.path}."])


def _set_aside(path: Path, folder: Path) -> Path:
    names = (folder.with_name(f"results.set-aside-{n}.json") for n in itertools.count(1))
    return path.rename(next(name for name in names if not os.path.lexists(name)))


def is_unreadable() -> bool:
    try:
        store.current().load()
    except StoreError:
        return True
    return False


def _invalid(result: Result) -> str | None:
    site = result.key.site
    patches = {
        patch.name: patch
        for patch in PATCHES
        if site in [each.site.name for each in registry.at_its_sites(patch)]
        or (patch.variable and site == VARIABLES_SITE)
    }
    if not patches:
        return f"{site!r} is not a known site"

    def invalid(candidate: Candidate) -> str | None:
        if candidate.patch == STOCK.patch:
            return "the stock call takes no parameters" if candidate.parameters else None
        if candidate.patch not in patches or patches[candidate.patch].repair:
            return f"{candidate.patch!r} is not a patch that is measured at {site}"
        return patches[candidate.patch].invalid(dict(candidate.parameters))

    candidates = filter(None, (result.choice, *(timing.candidate for timing in result.timings)))
    return next(filter(None, map(invalid, candidates)), None)


def _count(number: int) -> str:
    return f"{number} result{'' if number == 1 else 's'}"
