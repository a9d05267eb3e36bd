"""Advice on the settings of torch, MIOpen, AOTriton and aiter, and the hosts' own."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from rocm_boost import installed
from rocm_boost.hosts import HOSTS
from rocm_boost.patches import aotriton
from rocm_boost.report.advice.findings import Findings
from rocm_boost.report.versions import ALLOCATOR_VARIABLES
from rocm_boost.settings import flag
from rocm_boost.verdicts import TIP, Advice


def expandable_segments(findings: Findings) -> Iterator[Advice]:
    for name in ALLOCATOR_VARIABLES if "gfx1201" in findings.machine.archs else ():
        if re.search(r"expandable_segments\s*:\s*true", os.environ.get(name, ""), re.IGNORECASE):
            yield Advice(
                "expandable-segments",
                "expandable_segments:True silently gives NaN or zeroed memory on gfx1201.",
                f"Remove it from {name}.",
            )


def miopen_variables(findings: Findings) -> Iterator[Advice]:
    mode = os.environ.get("MIOPEN_FIND_MODE", "").strip()
    if mode.upper() in ("FAST", "2"):
        yield Advice(
            "miopen-find-mode",
            f"MIOPEN_FIND_MODE={mode} starts quickly, but picks convolutions up to 2x slower.",
            "Unset MIOPEN_FIND_MODE.",
        )
    if os.environ.get("MIOPEN_SEARCH_CUTOFF") == "":
        yield Advice(
            "miopen-cutoff",
            "MIOPEN_SEARCH_CUTOFF is set but empty, which makes MIOpen throw.",
            "Unset MIOPEN_SEARCH_CUTOFF.",
        )


def cudnn_benchmark(findings: Findings) -> Iterator[Advice]:
    cudnn = getattr(installed.imported("torch", "backends"), "cudnn", None)
    if findings.machine.archs and getattr(cudnn, "benchmark", False):
        yield Advice(
            "cudnn-benchmark",
            "The program set torch.backends.cudnn.benchmark, so MIOpen searches at length for "
            "each new size: a first decode can take minutes.",
            "Leave it False.",
        )


def experimental_attention(findings: Findings) -> Iterator[Advice]:
    version, archs = installed.aotriton_version(), findings.machine.archs
    if flag(aotriton.VARIABLE) and any(aotriton.is_broken(arch, version) for arch in archs):
        yield Advice(
            "aotriton-nan",
            f"With {aotriton.VARIABLE} set, AOTriton 0.11.0 gives NaN on gfx1100.",
            "Unset it, or install a newer torch.",
        )
    is_held_back = version is not None and aotriton.is_experimental("gfx1151", version)
    if "gfx1151" in archs and is_held_back and not os.environ.get(aotriton.VARIABLE):
        yield Advice(
            "aotriton-gfx1151",
            "This torch may use its slow math attention on gfx1151. The fused kernel is faster, "
            "but gives NaN at head dim 72 in compiled code that no site of rocm-boost reaches.",
            f"To accept that risk, set {aotriton.VARIABLE}=1.",
            TIP,
        )


def from_hosts(findings: Findings) -> Iterator[Advice]:
    for host in HOSTS:
        yield from host.advice(findings.machine.archs)


def aiter_rows(findings: Findings) -> Iterator[Advice]:
    # Only on that card does a shipped rule send calls to aiter.
    uses_aiter = "gfx1250" in findings.machine.archs and installed.has_aiter()
    if uses_aiter and not installed.aiter_has_rows("gfx1250"):
        yield Advice(
            "aiter-rows",
            "aiter has no tuned GEMM rows for gfx1250, so gemm may gain little.",
            "Upgrade amd-aiter, or run `rocm-boost tune`.",
            TIP,
        )


CHECKS = (
    expandable_segments,
    miopen_variables,
    cudnn_benchmark,
    experimental_attention,
    from_hosts,
    aiter_rows,
)
