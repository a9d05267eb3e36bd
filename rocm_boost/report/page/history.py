"""The page's rows on what has happened here: the last programs, and the trials' results."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime

from rocm_boost.dispatch.patch import REPAIR
from rocm_boost.report.page.rows import Report, Row, count, labelled
from rocm_boost.runs.folder import MAX_PROCESSES

_RUNS_SHOWN, _RESULTS_SHOWN = 3, 3


def rows(report: Report, *, in_full: bool) -> Iterator[Row]:
    runs, record = report["runs"], report["record"]
    for number, run in enumerate(runs if in_full else runs[:_RUNS_SHOWN]):
        label, details = "Earlier" if number else "Last run", _details(run, in_full=in_full)
        title, outcome = _title(run), _outcome(run)
        headline = f"{title}: {outcome or _kinds(run)}"
        if in_full:
            yield labelled(label, headline)
            yield from (labelled("", detail) for detail in details)
        elif number:
            text = ". ".join(filter(None, (outcome, *details)))
            yield labelled(label, f"{title}: {text}", max_lines=2)
        else:
            yield labelled(label, headline)
            yield labelled("", ". ".join(details), max_lines=3)
    if record and not record["on"]:
        yield labelled("Runs", "not recorded, as ROCM_BOOST_DISABLE says")
    elif record and record["error"]:
        yield labelled("Runs", record["error"])
    elif record and not runs:
        yield labelled("Runs", "none yet: a program is recorded once it uses the GPU")
    yield from _measured(report["measured"], in_full=in_full)


def _title(run: Report) -> str:
    when = f"{datetime.fromisoformat(run['updated']).astimezone():%b %d %H:%M}"
    processes = run["processes"]
    notes = (
        f"{processes}{'+' * (processes >= MAX_PROCESSES)} processes" if processes > 1 else "",
        "simulated" if run["simulated"] else "",
        "" if run["ended"] else "no exit seen",
    )
    return f"{run['program']} ({', '.join(filter(None, (when, *notes)))})"


def _outcome(run: Report) -> str | None:
    """None if calls were taken, and none has an estimate."""
    taken, saved = [p for p in run["patches"] if p["calls"]], run["estimated_seconds_saved"]
    if saved is not None:
        unit = " of GPU time" if run["processes"] > 1 else ""
        if saved < 0:
            return f"lost an estimated {_duration(-saved)}{unit}"
        has_more = any(p["speedup"] and p["estimated_calls"] < p["calls"] for p in taken)
        return f"saved an estimated {_duration(saved)}{unit}{' or more' * has_more}"
    return None if taken else "no call was changed" + ("" if run["ended"] else " so far")


def _kinds(run: Report) -> str:
    taken = (patch for patch in run["patches"] if patch["calls"])
    kinds = {"repaired" if patch["kind"] == REPAIR else "boosted" for patch in taken}
    return " and ".join(sorted(kinds))


def _details(run: Report, *, in_full: bool) -> Iterator[str]:
    patches = sorted(run["patches"], key=lambda p: -(p["estimated_seconds_saved"] or 0))
    if failed := [patch for patch in patches if patch["failure"]]:
        yield "FAILED: " + ", ".join(f"{patch['name']} ({patch['failure']})" for patch in failed)
    for label, is_repair in (("Repaired by", True), ("Boosted by", False)):
        if taken := [p for p in patches if p["calls"] and (p["kind"] == REPAIR) == is_repair]:
            yield f"{label} " + ", ".join(_use(patch, in_full=in_full) for patch in taken)
    if run["reasons"] and not failed:
        yield "No speed-up: " + "; ".join(run["reasons"] if in_full else run["reasons"][:2])
    if run["trial_seconds"]:
        yield f"Trials took {_duration(run['trial_seconds'])}"
    if run["disabled"]:
        yield "Disabled: " + ", ".join(run["disabled"])
    if variables := [p["name"] for p in patches if p["applied"] and not p["calls"]]:
        yield "Also on: " + ", ".join(variables)


def _use(patch: Report, *, in_full: bool) -> str:
    saved, speedup = patch["estimated_seconds_saved"], patch["speedup"]
    notes = [count(patch["calls"], "call")]
    if patch["graph_calls"]:
        notes[0] += " and uncounted graph replays"
    if saved is not None and in_full:
        notes.append(f"saved {_duration(saved)}")
    if speedup and (patch["estimated_calls"] < patch["calls"] or in_full):
        notes.append(f"up to {speedup:.1f}x in trials")
    return f"{patch['name']} ({', '.join(notes)})"


def _duration(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60), ("s", 1)):
        if abs(seconds) >= (size if unit == "s" else 2 * size):
            amount = seconds / size
            return f"{amount:.{0 if abs(amount) >= 10 else 1}f} {unit}"
    return f"{seconds * 1e3:.0f} ms"


def _measured(measured: Report, *, in_full: bool) -> Iterator[Row]:
    settled = [result for result in measured["results"] if result["choice"]]
    if not settled:
        if measured["error"]:
            yield labelled("Measured", "cannot be read or kept")
        return
    won = [result for result in settled if result["patch"]]
    won.sort(key=lambda result: -(result["speedup"] or 0))
    text = f"{count(len(settled), 'shape class', 'es')}, {len(won)} boosted"
    if not in_full:
        best = won and won[0]["speedup"]
        yield labelled("Measured", f"{text}, up to {best:.1f}x for one call" if best else text)
        return
    yield labelled("Measured", f"{text}, in {measured['path']}")
    for result in won[:_RESULTS_SHOWN]:
        gain = f"{result['speedup']:.2f}x" if result["speedup"] else "untimed"
        yield labelled("", f"{gain}: {result['patch']} at {result['site']}")
