"""Warnings and tips. Each is a function of the findings, and is silent on a healthy machine."""

from __future__ import annotations

from rocm_boost import log
from rocm_boost.report.advice import gpus, libraries, package
from rocm_boost.report.advice.findings import Findings
from rocm_boost.verdicts import WARNING, Advice

__all__ = ["Findings", "gather"]


def gather(findings: Findings) -> list[Advice]:
    """Everything that applies, warnings first."""
    found: list[Advice] = []
    for check in (*package.CHECKS, *gpus.CHECKS, *libraries.CHECKS):
        try:
            found += check(findings)
        except Exception as error:  # The page for bug reports must survive the bug.
            cause = f"The check {check.__name__} failed: {log.summary(error)}."
            found.append(Advice("check-failed", cause, "Please report this, with this page."))
    return sorted(dict.fromkeys(found), key=lambda advice: advice.level != WARNING)
