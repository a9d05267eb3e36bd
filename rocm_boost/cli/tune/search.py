"""Runs a program with the wide search on, and reports what it added to the store.

The search runs in a child, so that this process holds no GPU memory and outlives a crash.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Collection, Sequence

from rocm_boost import console, installed, settings
from rocm_boost.cli.tune import relay, summary
from rocm_boost.hardware.devices import Device
from rocm_boost.report import measurements, probe
from rocm_boost.settings import Settings
from rocm_boost.tuning import conditions, crashes, store
from rocm_boost.tuning.results import Key, Result

EXAMPLES = (sys.executable, "-m", "rocm_boost.cli.tune.examples")
_MAX_RESTARTS = 5


def find_gpus(user: Settings) -> tuple[list[Device], str]:
    """The GPUs that can be tuned, and the cause to give if there are none."""
    build = installed.torch_build()
    if build is None:
        return [], "torch is not installed in this Python"
    if not (build.hip or (user.arch and build.cuda)):
        return [], f"torch is a {build.platform} build, not a ROCm one"
    found = probe.ask(any_vendor=bool(user.arch), check=False)
    gpus = [dataclasses.replace(gpu, simulated_arch=user.arch) for gpu in found.gpus.values()]
    return [gpu for gpu in gpus if gpu.arch and not gpu.error], found.failure or "torch sees none"


def run(command: Sequence[str], user: Settings) -> int:
    """Tune the user's command, or with an empty one the built-in examples."""
    gpus, cause = find_gpus(user)
    if not gpus:
        console.error(f"no GPU to tune: {cause}. `rocm-boost status` says more")
        return 1
    kept = store.current()
    kept.update([])  # A store that cannot keep the results must show before the search.
    before = kept.load()
    crashed = {key for key, result in before.items() if crashes.suspect(result)}
    variables = {settings.TUNING: "1"}
    if user.home:  # A relative one would follow the command into another folder.
        variables[f"{settings.PREFIX}HOME"] = str(kept.folder)

    if command:
        console.error("tuning each new shape as the command reaches it")
        ending = relay.run(command, variables)
    else:
        ending = relay.Ending(1) if settings.TRIAL in user.disabled else _run_examples(variables)
    if not ending.started:
        return ending.status

    if ending.signalled:
        _withdraw_attempts(gpus, crashed)
    found = [r for key, r in kept.all().items() if r != before.get(key, Result(key))]
    if found:
        text = summary.table(found, before)
    elif ending.signalled:
        text = "Interrupted before anything was measured."
    else:
        already_tuned = sum(result.tuned for result in measurements.holding_for(gpus))
        text = summary.why_nothing(user, command, already_tuned)
    # A command's stdout stays its own.
    console.create(stderr=bool(command)).print(text, soft_wrap=True)
    return ending.status


def _withdraw_attempts(gpus: Sequence[Device], crashed: Collection[Key]) -> None:
    """A candidate that was running when the user stopped the search must not count as a crash."""
    for gpu in gpus:
        with conditions.sole_use(gpu) as alone:
            for key in store.current().all() if alone else ():
                if key.stack.gpu == gpu.name and key not in crashed:
                    crashes.withdraw(key)


def _run_examples(variables: dict[str, str]) -> relay.Ending:
    kept = store.current()
    for restarts in range(_MAX_RESTARTS + 1):
        if restarts:
            console.error("the search crashed; going on without the candidate that was running")
        before = kept.load()
        ending = relay.run(EXAMPLES, variables)
        if ending.status in (0, console.INTERRUPTED) or ending.signalled:
            return ending
        if kept.load() == before:  # No attempt is on record, so the same would happen again.
            break
    console.error(f"the search ended early, with exit status {ending.status}")
    return ending._replace(status=1)
