"""`rocm-boost status`: the page to paste into a bug report."""

from __future__ import annotations

import argparse
from pathlib import Path

from rocm_boost import __version__, console, report
from rocm_boost.hardware import kfd
from rocm_boost.report import page, probe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--all", action="store_true", help="list every patch with its reason, and every run"
    )
    parser.add_argument("--json", action="store_true", help="print the whole report as JSON")
    parser.add_argument(
        "--kfd",
        type=Path,
        metavar="DIR",
        help=f"report on the cards in a copy of a machine's {kfd.NODES.as_posix()}",
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=probe.SECONDS,
        metavar="SECONDS",
        help="how long torch may take over each question (default: %(default)g)",
    )


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) <= 3600:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and up to 3600")


def run(arguments: argparse.Namespace) -> int:
    try:
        found = {"version": __version__, **report.examine(arguments.kfd, arguments.timeout)}
    except kfd.BadTopology as error:
        console.error(f"--kfd: {error}")
        return 2
    if arguments.json:
        console.print_json(found)
    else:
        page.show(found, in_full=arguments.all)
    return 0
