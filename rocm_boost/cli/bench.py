"""`rocm-boost bench`: compare stock with boosted calls, through the real hosts."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence

from rocm_boost import console, runtime, settings
from rocm_boost.bench import document, isolation, rows, table, workbench
from rocm_boost.bench.rows import Row
from rocm_boost.bench.workloads import HostMissing
from rocm_boost.dispatch.patch import Patch
from rocm_boost.hardware.devices import Device
from rocm_boost.patches import PATCHES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "patches",
        nargs="*",
        type=_patch_name,
        metavar="PATCH",
        help="the patches to compare (default: all that have examples)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def _patch_name(text: str) -> str:
    name, known = settings.normalize(text), [patch.name for patch in PATCHES]
    if name not in known:
        raise argparse.ArgumentTypeError(f"unknown patch {text!r}{settings.suggest(name, known)}")
    return name


def run(arguments: argparse.Namespace) -> int:
    names = list(dict.fromkeys(arguments.patches))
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
        try:
            for row in _compare(patches, user, device):
                found.append(row)  # noqa: PERF402 - An interrupt must keep the rows so far.
        except KeyboardInterrupt:
            console.error("interrupted; these are the results so far")
            code = console.INTERRUPTED
    words = [*names, "--json"] if arguments.json else names
    report = document.build(device, user, words, found)
    if arguments.json:
        console.print_json(report)
    else:
        console.create().print(table.render(report), soft_wrap=True)
    return code or int(any(row.outcome in (rows.WRONG, rows.FAILED) for row in found))


def _compare(patches: Sequence[Patch], user: settings.Settings, device: Device) -> Iterator[Row]:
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
            console.error(f"[{done}/{total}] {patch.name}: {example.title}")
            comparison = Comparison(patch, workbench.sized_for(example, device), boosted, device)
            row = comparison.run()
            row.default = defaults[comparison.evidence.site]
            del comparison  # With its tensors.
            workbench.release_memory(device)
            yield row
