"""The page's rows on the patches: a summary by state, or a table with every reason."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from rocm_boost.dispatch.patch import REPAIR, SUPPORT
from rocm_boost.report.page.rows import BLANK, Report, Row, labelled
from rocm_boost.tuning import conditions
from rocm_boost.verdicts import PREDICTED, State

_NAME_WIDTH, _STATE_WIDTH = 19, 12
_STYLES = {"on": "green", "upstream": "green", "trial": "cyan", "failed": "bold red"}
_GROUPS = {
    "Failed": "bold red",
    "Repairs": "bold green",
    "Speed-ups": "bold green",
    "To try": "bold cyan",
    "Disabled": "bold",
}
_LINES_OF_A_GROUP = 2


def summary(report: Report) -> Iterator[Row]:
    """Its height does not grow with the number of patches."""
    groups, rest = defaultdict[str, list[str]](list), defaultdict[str, int](int)
    hosts = _installed_hosts(report)
    for patch in report["patches"]:
        if label := _group(patch):
            groups[label].append(patch["name"])
        elif patch["kind"] != SUPPORT:
            rest[_why_unused(patch, hosts)] += 1
    for label, style in _GROUPS.items():
        if names := groups[label]:
            lead = "measured at first use: " if label == "To try" else ""
            yield labelled(label, lead + ", ".join(names), style, _LINES_OF_A_GROUP)
    archs = {gpu["arch"] for gpu in report["gpus"]} - {None}
    if archs and archs.isdisjoint(conditions.DEFAULT_ARCHS) and not groups["Speed-ups"]:
        yield labelled("Speed-ups", "none by default on this card; `rocm-boost tune` may find some")
    if rest:
        yield labelled("Unused", "; ".join(f"{number} {why}" for why, number in rest.items()))


def _group(patch: Report) -> str | None:
    state = patch["state"]
    if state == State.ON and patch["kind"] != SUPPORT:
        return "Repairs" if patch["kind"] == REPAIR else "Speed-ups"
    return {"failed": "Failed", "trial": "To try", "disabled": "Disabled"}.get(state)


def _why_unused(patch: Report, hosts: set[str]) -> str:
    if not any(_host_of(site) in hosts for site in patch["sites"]):
        return "for hosts that are not installed"
    if patch["state"] == State.UNSUPPORTED:
        return "for another release of a host"
    return "off on this card or set-up"


def table(report: Report) -> Iterator[Row]:
    def row(name: str, state: str, reason: str, style: str = "") -> Row:
        labels = [
            (f"{name:<{_NAME_WIDTH - 1}} ", style),
            (f"{state:<{_STATE_WIDTH}}", style or _STYLES.get(state, "dim")),
        ]
        return Row(labels, reason)

    yield row("Patch", "State", "Reason", "bold")
    hosts = _installed_hosts(report)
    for patch in report["patches"]:
        # Spelled out on every line, it would push most of them over the edge.
        reason = patch["reason"].removesuffix(PREDICTED) + "*" * patch["predicted"]
        yield row(patch["name"], patch["state"], reason)
        for site in patch["sites"]:
            is_notable = site["state"] in ("upstream", "failed", "unsupported")
            if is_notable and _host_of(site) in hosts and site["state"] != patch["state"]:
                yield row("", site["state"], f"at {site['name']}")
    if any(patch["predicted"] for patch in report["patches"]):
        yield BLANK
        yield Row((), "* predicted from the installed files; --json lists every site")


def _installed_hosts(report: Report) -> set[str]:
    hosts = {host["name"] for host in report["hosts"] if host["version"]}
    return hosts | {"torch"} if report["versions"]["torch"] else hosts


def _host_of(site: Report) -> str:
    return str(site["name"]).partition(".")[0]
