"""What `tune` says at its end: the table of before and after, or why there is none."""

from __future__ import annotations

import itertools
import os
import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence

from rocm_boost import settings
from rocm_boost.console import WIDTH, wrap
from rocm_boost.settings import Settings
from rocm_boost.tuning import results
from rocm_boost.tuning.results import STOCK, Key, Result

_FIGURES = "{:>11}{:>10}{:>8}"
_LABEL_WIDTH = WIDTH - len(_FIGURES.format("", "", ""))
_PYTHON = re.compile(r"python[\d.]*t?(\.exe)?", re.IGNORECASE)
_NO_HOOK = 44
_HOOK_CHECK = f"import sys; sys.exit(0 if 'rocm_boost._hook' in sys.modules else {_NO_HOOK})"


def table(found: Sequence[Result], earlier: Mapping[Key, Result]) -> str:
    def group(result: Result) -> tuple[str, str]:
        stack = result.key.stack
        simulated = stack.simulated_arch and f"simulating {stack.simulated_arch}"
        return ", ".join(filter(None, (stack.gpu, stack.arch, simulated))), result.key.site

    lines: list[str] = []
    last_card = None
    for (card, site), members in itertools.groupby(sorted(found, key=group), group):
        if card != last_card:
            lines += ["", card] if lines else [card]
        last_card = card
        lines += ["", site.ljust(_LABEL_WIDTH) + _FIGURES.format("before ms", "after ms", "ratio")]
        for result in members:
            lines += _rows(result, earlier.get(result.key))
    return "\n".join([*lines, "", "before: the stock call. after: what runs from now on."])


def _rows(result: Result, earlier: Result | None) -> Iterator[str]:
    before, after = result.ms(STOCK), result.ms(result.choice)
    figures = _FIGURES.format(
        *(f"{ms:.3f}" if ms else "-" for ms in (before, after)),
        f"{before / after:.2f}x" if before and after else "-",
    )
    first, *rest = wrap(result.key.label, "  ", _LABEL_WIDTH)
    yield first.ljust(_LABEL_WIDTH) + figures
    yield from rest
    notes = [f"now: {result.choice}" if result.choice else "not finished"]
    if earlier and earlier.choice not in (None, result.choice):
        notes.append(f"was: {earlier.choice}")
    outcomes = [timing.outcome for timing in result.dropped.values()]
    notes += [f"{outcomes.count(name)} {name}" for name in sorted(results.DROPPED & {*outcomes})]
    yield from wrap("; ".join(notes), "    ")


def why_nothing(user: Settings, command: Sequence[str], already_tuned: int) -> str:
    """`command` is empty for the built-in examples."""
    if settings.TRIAL in user.disabled:
        causes = ["ROCM_BOOST_DISABLE turns trials off."]
    elif command and _lacks_hook(command):
        causes = [f"rocm-boost's import hook does not run in {command[0]}. Install it there."]
    else:
        causes = list(_possible_causes(user, command, already_tuned))
    heading = "Nothing was measured." + (" Likely causes:" if len(causes) > 1 else "")
    return "\n".join([heading, *(line for cause in causes for line in wrap(cause, "  "))])


def _possible_causes(user: Settings, command: Sequence[str], already_tuned: int) -> Iterator[str]:
    if already_tuned:
        yield (
            f"These shapes are tuned already ({already_tuned} stored for this machine). "
            "`rocm-boost tune --reset` starts afresh."
        )
    if user.enabled:
        yield "A call that a patch in ROCM_BOOST_ENABLE takes gets no trial."
    if command:
        yield "The command made no call that a patch covers and that is large enough to time."
        if not _PYTHON.fullmatch(os.path.basename(command[0])):
            yield "rocm-boost is not installed in the Python that the command runs."
    yield "No trial could run at that moment: ROCM_BOOST_LOG=debug says why."


def _lacks_hook(command: Sequence[str]) -> bool:
    """Only a Python can be asked: another program might do its whole work again."""
    if not _PYTHON.fullmatch(os.path.basename(command[0])):
        return False
    flags = itertools.takewhile(re.compile("-[BEIOPSbqsu]+").fullmatch, command[1:])
    try:
        asked = subprocess.run(
            [command[0], *flags, "-c", _HOOK_CHECK],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=10,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return asked.returncode == _NO_HOOK
