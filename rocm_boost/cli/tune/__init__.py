"""`rocm-boost tune`: search for the best settings on this card, and manage what is stored."""

from __future__ import annotations

import argparse
from pathlib import Path

from rocm_boost import console, runtime
from rocm_boost.bench import workbench
from rocm_boost.cli.tune import search, transfer
from rocm_boost.settings import Settings
from rocm_boost.tuning.files import StoreError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--export FILE | --import FILE | --reset | -- COMMAND ...]"
    parser.add_argument(
        "command",
        nargs="*",
        metavar="COMMAND",
        help="a program whose own shapes to tune (default: the built-in examples)",
    )
    action = parser.add_mutually_exclusive_group()
    action.add_argument(
        "--export", type=Path, metavar="FILE", help="write the stored results to a JSON file"
    )
    action.add_argument(
        "--import", type=Path, metavar="FILE", dest="source", help="add the results in such a file"
    )
    action.add_argument("--reset", action="store_true", help="forget every stored result")


def run(arguments: argparse.Namespace) -> int:
    manages_store = arguments.export or arguments.source or arguments.reset
    if manages_store and arguments.command:
        console.error("tune: --export, --import and --reset take no command")
        return 2
    user = runtime.read_settings()
    with workbench.patches_off(user):
        try:
            if not manages_store:
                return search.run(arguments.command, user)
            console.create().print(_manage_store(arguments, user), soft_wrap=True)
        except StoreError as error:
            console.error(error)
            if not arguments.reset and transfer.is_unreadable():
                console.error("`rocm-boost tune --reset` sets that store aside")
            return 1
    return 0


def _manage_store(arguments: argparse.Namespace, user: Settings) -> str:
    if arguments.export:
        return transfer.export(arguments.export)
    if arguments.source:
        return transfer.import_(arguments.source, lambda: search.find_gpus(user)[0])
    return transfer.reset()
