"""Warnings and tips: checks of the findings, and a table of known faults. See `docs/advice.md`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from rocm_boost import log
from rocm_boost.hosts import HOSTS
from rocm_boost.report.advice import gpus, known_faults, package
from rocm_boost.report.advice.fault import Facts
from rocm_boost.report.advice.findings import Findings
from rocm_boost.verdicts import WARNING, Advice

__all__ = ["Findings", "gather"]

_Given = TypeVar("_Given")


def gather(findings: Findings) -> list[Advice]:
    """Everything that applies, warnings first."""
    found: list[Advice] = []
    for check in (*package.CHECKS, *gpus.CHECKS, _faults_of_the_stack):
        found += _guarded(check.__name__, check, findings)
    return sorted(dict.fromkeys(found), key=lambda advice: advice.level != WARNING)


def _faults_of_the_stack(findings: Findings) -> Iterator[Advice]:
    # Without a ROCm torch none of them can occur, and they would bury the advice to get one.
    if not findings.machine.runs_rocm:
        return
    facts = Facts.of(findings.machine)
    for fault in known_faults.FAULTS:
        yield from _guarded(fault.id, fault.advice, facts)
    for host in HOSTS:
        yield from _guarded(host.name, host.advice, findings.machine.archs)


def _guarded(name: str, check: Callable[[_Given], Iterable[Advice]], given: _Given) -> list[Advice]:
    try:
        return list(check(given))
    except Exception as error:  # The page for bug reports must survive the bug.
        cause = f"The check {name} failed: {log.summary(error)}."
        return [Advice("check-failed", cause, "Please report this, with this page.")]
