"""Advice on rocm-boost itself: its hook, its variables, its patches and its store."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path

from rocm_boost import import_hook, installed, registry, runtime
from rocm_boost.patches import PATCHES
from rocm_boost.report.advice.findings import Findings
from rocm_boost.tuning import conditions
from rocm_boost.verdicts import Advice, State

_ACTIVATE = "call rocm_boost.activate() at the top of the program"


def hook_did_not_run(findings: Findings) -> Iterator[Advice]:
    if findings.hook != "missing":
        return
    if path_file := next(Path(sys.executable or "").parent.glob("python*._pth"), None):
        why, mend = "this is an embedded Python", f"Add the line `import site` to {path_file}"
    elif sys.flags.no_site:
        why, mend = "Python was started with -S", "Start it without -S"
    else:
        why = "rocm_boost.pth is in no site folder, as after a --target install"
        mend = "Install rocm-boost with this Python's own `python -m pip`"
    cause = f"The import hook did not run, so nothing is patched: {why}."
    yield Advice("hook", cause, f"{mend}, or {_ACTIVATE}.")


def hook_failed(findings: Findings) -> Iterator[Advice]:
    if findings.hook == "failed" and (finder := import_hook.finder()):
        cause = f"rocm-boost stopped after an error, so nothing is patched: {finder.failure}."
        yield Advice("hook", cause, "Reinstall it, and report this page if that does not help.")


def bad_variables(findings: Findings) -> Iterator[Advice]:
    for problem in runtime.read_settings().problems:
        yield Advice("variable", f"{problem}.", "Correct it, or unset it.")


def failed_patches(findings: Findings) -> Iterator[Advice]:
    for patch in findings.patches:
        for site in patch["sites"]:
            if site["state"] == State.FAILED:
                yield Advice(
                    "patch-failed",
                    f"{patch['name']} failed at {site['name']}: {site['reason']}.",
                    f"Please report it, with this page. {patch['kill_switch']} silences it.",
                )


def missed_repairs(findings: Findings) -> Iterator[Advice]:
    states = {(p["name"], s["name"]): s["state"] for p in findings.patches for s in p["sites"]}
    for patch in PATCHES:
        for each in registry.at_its_sites(patch) if patch.mends_output else ():
            host, cards = each.site.host, sorted(each.gate & findings.machine.archs)
            is_unsupported = states[patch.name, each.site.name] == State.UNSUPPORTED
            if cards and is_unsupported and installed.folder(host):
                tested = registry.LIBRARIES.get(host)
                yield Advice(
                    "repair-missed",
                    f"{patch.name} cannot patch {host} {installed.version(host)}, so output on "
                    f"{cards[0]} may be wrong.",
                    f"Install {host} {tested[1]}, or a newer rocm-boost."
                    if tested
                    else "Please report it, with this page.",
                )


def unusable_store(findings: Findings) -> Iterator[Advice]:
    path, error = findings.measured["path"], findings.measured["error"]
    if error and (path or any(map(conditions.are_on, findings.machine.gpus))):
        mend = "Move it away, or point" if path else "Point"
        yield Advice(
            "store",
            f"Trials are repeated in every process: {error}.",
            f"{mend} ROCM_BOOST_HOME at a folder that you can write to.",
        )


def crashed_candidates(findings: Findings) -> Iterator[Advice]:
    for result in findings.measured["results"]:
        for candidate in result["crashed"]:
            yield Advice(
                "crashed",
                f"A process died while trying {candidate} at {result['site']}, so that "
                "candidate is skipped.",
                "If something else killed it, `rocm-boost tune --reset` measures afresh.",
            )


CHECKS = (
    hook_did_not_run,
    hook_failed,
    bad_variables,
    failed_patches,
    missed_repairs,
    unusable_store,
    crashed_candidates,
)
