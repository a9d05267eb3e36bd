"""The `bench` document of a machine without a GPU, in a few lines."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rocm_boost.bench import rows
from rocm_boost.console import wrap

Entry = Mapping[str, Any]

_OUTCOMES = {
    rows.WRONG: "wrong",
    rows.FAILED: "failed",
    rows.SKIPPED: "skipped",
    rows.DECLINED: "declined",
    rows.UPSTREAM: "left to the host",
}
"""The worst first."""
_MAX_CAUSES = 4
"""Beyond those of what is wrong or failed, which are all given."""
_MAX_CAUSE_LENGTH = 110


def render(document: Entry) -> str:
    results = document["results"]
    right = sum(entry["outcome"] == rows.OK for entry in results)
    lines = [f"Examples that gave the right output on the CPU: {right} of {len(results)}."]
    faults, others = (
        [line for outcome in outcomes for line in _causes(results, outcome)]
        for outcomes in (list(_OUTCOMES)[:2], list(_OUTCOMES)[2:])
    )
    for cause in [*faults, *others[:_MAX_CAUSES]]:
        first, *rest = wrap(cause, "    ")
        lines += [first[2:], *rest]
    if len(others) > _MAX_CAUSES:
        lines.append(f"  Other causes, which --json gives: {len(others) - _MAX_CAUSES}")
    lines.append("Nothing was timed, because torch sees no GPU.")
    if faults:
        lines.append("Next: please report this, with the output of `rocm-boost bench --json`.")
    else:
        lines.append("Next: `rocm-boost bench --models` on an AMD GPU shows what programs gain.")
    return "\n".join(lines)


def _causes(results: Sequence[Entry], outcome: str) -> Iterator[str]:
    by_reason: dict[str, list[Entry]] = {}
    for entry in results:
        if entry["outcome"] == outcome:
            by_reason.setdefault(entry["reason"] or "", []).append(entry)
    for reason, entries in sorted(by_reason.items(), key=lambda item: -len(item[1])):
        patches = list(dict.fromkeys(entry["patch"] for entry in entries))
        is_fault = outcome in (rows.WRONG, rows.FAILED)
        whose = ", ".join(patches) if is_fault or len(patches) < 3 else f"{len(patches)} patches"
        is_cut = not is_fault and len(reason) > _MAX_CAUSE_LENGTH
        cause = f"{reason[:_MAX_CAUSE_LENGTH]}..." if is_cut else reason
        yield f"{len(entries)} {_OUTCOMES[outcome]} ({whose}): {cause}"
