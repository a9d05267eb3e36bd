"""`rocm-boost bench`: compare stock with boosted calls, or whole models, through the real hosts."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rocm_boost import console, installed, log, runtime, settings
from rocm_boost.bench import document, isolation, progress, rows, table, verdict, workbench
from rocm_boost.bench.models import catalog, schedule, screen, worker
from rocm_boost.bench.models.results import Result
from rocm_boost.bench.rows import Row
from rocm_boost.bench.workloads import HostMissing
from rocm_boost.dispatch.patch import Patch
from rocm_boost.hardware.devices import Device
from rocm_boost.patches import PATCHES
from rocm_boost.tuning import timer

_INTERRUPTED = "interrupted; these are the results so far"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    what.add_argument(
        "patches",
        nargs="*",
        default=[],
        type=_name_of("patch", [patch.name for patch in PATCHES]),
        metavar="PATCH",
        help="the patches to compare (default: all that have examples)",
    )
    what.add_argument(
        "--models",
        nargs="*",
        type=_name_of("model", catalog.NAMES),
        metavar="MODEL",
        help="compare whole models with random weights, stock against the default install, "
        f"in at most 10 minutes (default: all of {', '.join(catalog.NAMES)})",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def _name_of(kind: str, known: Sequence[str]) -> Callable[[str], str]:
    def read(text: str) -> str:
        if (name := settings.normalize(text)) not in known:
            nearest = settings.suggest(name, known)
            raise argparse.ArgumentTypeError(f"unknown {kind} {text!r}{nearest}")
        return name

    return read


def run(arguments: argparse.Namespace) -> int:
    if arguments.models is None:
        return _run_examples(list(dict.fromkeys(arguments.patches)), as_json=arguments.json)
    with schedule.signals_interrupt():
        return _run_models(list(dict.fromkeys(arguments.models)), as_json=arguments.json)


def _run_examples(names: list[str], *, as_json: bool) -> int:
    by_name = {patch.name: patch for patch in PATCHES}
    patches = [by_name[name] for name in names] or [p for p in PATCHES if p.examples]
    user = runtime.read_settings()
    found: list[Row] = []
    code = 0
    # Before torch is imported: a patch that sets a variable cannot be taken back.
    with workbench.stdout_to_stderr(), workbench.patches_off(user):
        try:
            device = workbench.open_device()
        except HostMissing as missing:
            console.error(f"bench needs torch, but {missing}")
            return 1
        is_brief = not device.is_gpu and user.log not in ("info", "debug")
        shown = (
            progress.on_one_line() if is_brief else contextlib.nullcontext(progress.line_by_line)
        )
        try:
            with shown as tell:
                for row in _compare(patches, user, device, tell):
                    found.append(row)  # noqa: PERF402 - An interrupt must keep the rows so far.
        except KeyboardInterrupt:
            console.error(_INTERRUPTED)
            code = console.INTERRUPTED
    command = document.command(user, [*names, *["--json"] * as_json])
    report = document.build(device, command, results=found)
    _print(report, table.render if device.is_gpu else verdict.render, as_json=as_json)
    return code or _status(row.outcome for row in found)


def _compare(
    patches: Sequence[Patch], user: settings.Settings, device: Device, tell: progress.Progress
) -> Iterator[Row]:
    from rocm_boost.bench.comparison import Comparison  # It imports torch.

    done, total = 0, sum(len(p.examples) for p in patches if p.name not in user.disabled)
    for patch in patches:
        if patch.name in user.disabled:
            yield Row(patch.name, reason="ROCM_BOOST_DISABLE names it")
            continue
        if not patch.examples:
            yield Row(patch.name, reason="it has no workload; `rocm-boost status` shows its state")
            continue
        defaults = isolation.default_states(user, patch, device)
        boosted = isolation.boosted(user, patch, device)
        for example in patch.examples:
            done += 1
            tell(done, total, f"{patch.name}: {example.title}")
            comparison = Comparison(patch, workbench.sized_for(example, device), boosted, device)
            row = comparison.run()
            row.default = defaults[comparison.evidence.site]
            del comparison  # With its tensors.
            workbench.release_memory(device)
            yield row


def _run_models(names: list[str], *, as_json: bool) -> int:
    start, user, code = timer.clock(), runtime.read_settings(), 0
    for problem in user.problems:
        log.warning("%s", problem)
    if (card := _find_gpu()) is None:
        return 1
    size = catalog.size_for(card.free_bytes, card.device.compute_units)
    models = [model for model in catalog.models(size) if model.name in (names or catalog.NAMES)]
    found = [Result.pending(model) for model in models]
    try:
        schedule.run(models, found, card.device.index, start + schedule.SECONDS)
    except KeyboardInterrupt:
        console.error(_INTERRUPTED)
        code = console.INTERRUPTED
    report = document.build(
        card.device,
        document.command(user, ["--models", *names, *["--json"] * as_json]),
        free_mib=card.free_bytes // 2**20,
        size=size.name,
        seconds=timer.clock() - start,
        models=found,
    )
    _print(report, screen.render, as_json=as_json)
    return code or _status(row.outcome for result in found for row in result.rows)


def _find_gpu() -> schedule.Card | None:
    """Says why, if there is none."""
    try:
        card = schedule.find_card() if installed.torch_build() else None
    except worker.Stopped as stop:
        cause = f"torch {stop}"
    else:
        if card and card.device.is_gpu:
            return card
        cause = "torch sees none" if card else "torch is not installed"
    console.error(f"bench --models needs a GPU, but {cause}.")
    console.error("`rocm-boost status` says what is missing.")
    return None


def _print(report: dict[str, Any], render: Callable[[Any], str], *, as_json: bool) -> None:
    if as_json:
        console.print_json(report)
    else:
        console.create().print(render(report), soft_wrap=True)


def _status(outcomes: Iterable[str]) -> int:
    return int(any(outcome in (rows.WRONG, rows.FAILED) for outcome in outcomes))
