"""Lays a report out on one screen, with what matters most on this machine at the top."""

from __future__ import annotations

from collections.abc import Iterator

from rocm_boost.report.page import history, machine, patches, rows
from rocm_boost.report.page.rows import BLANK, Report, Row, labelled
from rocm_boost.verdicts import TIP, WARNING

_HOOK = {
    "startup": "ran at start-up",
    "activated": "was installed by activate()",
    "deactivated": "is deactivated",
    "failed": "STOPPED AFTER AN ERROR",
    "missing": "DID NOT RUN",
}
_STYLES = {WARNING: "bold yellow", TIP: "bold cyan"}
_KILL_SWITCH = "ROCM_BOOST_DISABLE switches off patches or sites, by name, or `all`."
_MORE = "--all gives every reason. ROCM_BOOST_DISABLE=<patch> switches one off."


def show(report: Report, *, in_full: bool = False) -> None:
    title = [(f"rocm-boost {report['version']}", "bold")]
    shown = [Row(title, f": the hook {_HOOK[report['hook']]}")]
    for section in filter(None, _sections(report, in_full)):
        shown += [*section, BLANK]
    rows.show(shown[:-1])


def _sections(report: Report, in_full: bool) -> Iterator[list[Row]]:
    yield [*_idleness(report["idle"]), *_advice(report, WARNING)]
    # Where nothing can run, every patch would repeat the cause.
    is_at_work = in_full or not report["idle"]
    if is_at_work or report["runs"]:
        yield list(history.rows(report, in_full=in_full))
    if is_at_work:
        yield list(patches.table(report) if in_full else patches.summary(report))
    footer = [labelled("More", _KILL_SWITCH if in_full else _MORE)] if is_at_work else []
    yield [*machine.rows(report, in_full=in_full), *_advice(report, TIP), *footer]


def _idleness(idle: Report | None) -> Iterator[Row]:
    if idle:
        yield labelled("Idle", f"It changes nothing here, because {idle['cause']}.", "bold yellow")
    if idle and idle["remedy"]:
        yield labelled("Next", idle["remedy"])


def _advice(report: Report, level: str) -> Iterator[Row]:
    for advice in report["advice"]:
        if advice["level"] == level:
            yield labelled(level.title(), f"{advice['cause']} {advice['remedy']}", _STYLES[level])
