"""The `rocm-boost` command.

Each sub-command is a module here with `add_arguments(parser)` and `run(arguments) -> int`.
"""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from rocm_boost import __version__, console

_COMMANDS = {
    "status": "show what your programs got, and what applies here (the default)",
    "bench": "time stock against boosted, through the real hosts",
    "tune": "search for the best settings on this card",
}


def main(argv: Sequence[str] | None = None) -> int:
    console.harden_streams()
    try:
        arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    except SystemExit as stop:  # How argparse ends after help, the version or a usage error.
        return int(stop.code or 0)
    try:
        return int(arguments.run(arguments))
    except KeyboardInterrupt:
        return console.INTERRUPTED


def _parse(words: list[str]) -> argparse.Namespace:
    if not words or (words[0].startswith("-") and words[0] not in ("-h", "--help", "--version")):
        words = ["status", *words]
    parser = argparse.ArgumentParser(
        prog="rocm-boost",
        description="Speed-ups and repairs for torch programs on AMD GPUs.",
    )
    parser.add_argument("--version", action="version", version=f"rocm-boost {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name == words[0]:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    if words[0] != "tune" or "--" not in words:
        return parser.parse_args(words)
    # Some releases of argparse drop every `--`, the user's command's own included.
    split = words.index("--")
    arguments = parser.parse_args(words[:split])
    if getattr(arguments, "command", None):
        parser.error(f"tune: unexpected {arguments.command[0]!r} before --")
    if not words[split + 1 :]:
        parser.error("tune: no command after --")
    arguments.command = words[split + 1 :]
    return arguments
