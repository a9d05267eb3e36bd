"""Each patch's state and the reason for it, as `status` reports them."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rocm_boost import installed, log, settings
from rocm_boost.hardware import architectures
from rocm_boost.hardware.devices import Device
from rocm_boost.patching import ledger, variables
from rocm_boost.patching.choices import Member
from rocm_boost.patching.records import Patch, Seam, State, Variable, Verdict
from rocm_boost.tuning import conditions, results, store
from rocm_boost.tuning.results import STOCK, Result, Stack

_ORDER = list(State)
_NOT_CHOSEN = "measured here: not chosen"
PREDICTED = " (predicted)"


def describe(
    patch: Patch, gpus: Sequence[Device], idle: str | None = None, stopped: Verdict | None = None
) -> dict[str, Any]:
    """`gpus` are the AMD or simulated devices. `idle` is why no patch can run here, if none can.

    `stopped` is every site's verdict once the whole package has stood down.
    """
    sites = {
        site.seam.name: _guarded(_site, Member(patch, site), gpus, idle) for site in patch.sites
    }
    if patch.variable:
        sites["torch"] = _guarded(_variable, patch, patch.variable, gpus, idle)
    if stopped or patch.name in settings.current.disabled:
        verdict = stopped or Verdict(State.DISABLED, "ROCM_BOOST_DISABLE names it")
        sites = dict.fromkeys(sites, verdict)
    state, reason = _most_active(sites.values())
    lost = next((v.reason for v in sites.values() if v.reason.startswith(_NOT_CHOSEN)), None)
    if state is State.TRIAL and lost:  # Other sites still await theirs.
        reason = lost
    missing = [site.seam.host for site in patch.sites if not installed.folder(site.seam.host)]
    if state is State.UNSUPPORTED and len(missing) == len(sites):
        *others, last = dict.fromkeys(missing)
        reason = f"needs {', '.join(others)} or {last}" if others else f"needs {last}"
    return {
        "name": patch.name,
        "summary": patch.summary,
        "state": state.value,
        "reason": reason,
        "calls": ledger.calls(patch.name),
        "kill_switch": f"ROCM_BOOST_DISABLE={patch.name}",
        "sites": [
            {
                "name": name,
                "state": verdict.state.value,
                "reason": verdict.reason,
                "calls": ledger.tally(patch.name, name).calls,
            }
            for name, verdict in sites.items()
        ],
    }


def measured(gpus: Sequence[Device]) -> list[Result]:
    """The stored results that hold for these GPUs and the software installed now."""
    stored = store.current().all().values()
    hosts = {_host(result) for result in stored} & {"torch", *installed.SUPPORTED}
    stacks = {Stack.of(gpu, host) for gpu in gpus for host in hosts}
    return [result for result in stored if result.key.stack in stacks]


def _host(result: Result) -> str:
    return result.key.stack.host.partition(" ")[0]


def _guarded(function: Callable[..., Verdict], *args: Any) -> Verdict:
    try:
        return function(*args)
    except Exception as error:  # The page for bug reports must survive the bug.
        return Verdict(State.FAILED, log.summary(error))


def _most_active(verdicts: Iterable[Verdict]) -> Verdict:
    # Between equals, what has been seen says more than what is predicted.
    return min(verdicts, key=lambda v: (_ORDER.index(v.state), v.reason.endswith(PREDICTED)))


def _variable(
    patch: Patch, variable: Variable, gpus: Sequence[Device], idle: str | None
) -> Verdict:
    if verdict := variables.decided(patch):
        return verdict
    if not installed.folder("torch"):
        return Verdict(State.UNSUPPORTED, "torch is not installed")
    if idle:
        return Verdict(State.OFF, idle)
    state, reason = variables.predict(variable, gpus)
    return Verdict(state, reason + PREDICTED)


def _site(member: Member, gpus: Sequence[Device], idle: str | None) -> Verdict:
    seam, tally = member.site.seam, member.tally
    source = next(filter(None, map(installed.source, seam.modules)), "")
    patched = ledger.seams.get(seam.name)
    if problem := (patched if patched and patched.state is not State.ON else None):
        return problem
    if not patched and (problem := _missing(seam, source)):
        return problem
    if tally.failure:
        return Verdict(State.FAILED, tally.failure)
    if idle:
        return Verdict(State.OFF, idle)
    if member.patch.name in settings.current.bad_tiles:
        return Verdict(State.OFF, "ROCM_BOOST_SET gives it an invalid tile")
    if tally.upstream and not tally.calls:
        return Verdict(State.UPSTREAM, tally.upstream)
    models = {(gpu.name, gpu.arch): gpu for gpu in gpus}.values()
    verdicts = [_if_reached(seam, gpu, _on_card(member, gpu, source)) for gpu in models]
    state, reason = _most_active(verdicts or [Verdict(State.OFF, "no AMD GPU")])
    if tally.calls and state is not State.ON:
        return Verdict(State.ON, "it has taken calls in this process")
    if patched:
        return Verdict(state, reason)
    if any(name in sys.modules for name in seam.modules):
        return Verdict(State.OFF, "imported unseen by the hook; call rocm_boost.activate()")
    return Verdict(state, reason + PREDICTED)


def _missing(seam: Seam, source: str) -> Verdict | None:
    if not installed.folder(seam.host):
        return Verdict(State.UNSUPPORTED, f"{seam.host} is not installed")
    if re.search(seam.marker, source):
        return None
    release = f"{seam.host} {installed.version(seam.host)}"
    return Verdict(State.UNSUPPORTED, f"{release} lacks the code that this patches{PREDICTED}")


def _if_reached(seam: Seam, gpu: Device, verdict: Verdict) -> Verdict:
    """A patch that would be ready for calls is off where the host's defaults send none."""
    is_active = verdict.state in (State.ON, State.TRIAL)
    cause = is_active and gpu.arch and seam.bypassed(gpu.arch)
    return Verdict(State.OFF, cause) if cause else verdict


def _on_card(member: Member, gpu: Device, source: str) -> Verdict:
    patch, site, arch = member.patch, member.site, gpu.arch or gpu.name
    if member.is_enabled:
        verdict = Verdict(State.ON, "ROCM_BOOST_ENABLE names it")
    elif patch.rescue and gpu.arch:
        verdict = Verdict(State.ON, "if attention cannot launch or fit")
    elif gpu.arch in site.gate:
        rule = "known fault on" if patch.repair else "shipped rule for"
        verdict = Verdict(State.ON, f"{rule} {arch}")
    elif patch.repair:
        verdict = Verdict(State.OFF, f"needed only on {architectures.describe(site.gate)}")
    else:
        verdict = Verdict(State.TRIAL, f"no shipped rule for {arch}")
    verdict = site.predict(source, arch, verdict) or verdict
    if patch.repair or member.is_enabled or verdict.state is State.OFF:
        return verdict
    found = _with_results(member, gpu, verdict)
    # A win here shows that the host does not do it all, whatever its source suggests.
    return verdict if verdict.state is State.UPSTREAM and found.state is not State.ON else found


def _with_results(member: Member, gpu: Device, verdict: Verdict) -> Verdict:
    name = member.patch.name
    raced = [
        result
        for result in measured([gpu])
        if result.key.site == member.site.seam.name
        and result.choice is not None
        and any(t.way.patch == name and t.outcome != results.SKIPPED for t in result.timings)
    ]
    won = [r for r in raced if r.choice and r.choice.patch == name and r.choice not in r.dropped]
    classes = f"{len(raced)} shape class{'' if len(raced) == 1 else 'es'}"
    if won:
        gains = [a / b for r in won if (a := r.ms(STOCK)) and (b := r.ms(r.choice))]
        best = f", up to {max(gains):.2f}x" if gains else ""
        return Verdict(State.ON, f"measured here: chosen in {len(won)} of {classes}{best}")
    if raced and (verdict.state is State.TRIAL or any("rule" in r.key.size for r in raced)):
        return Verdict(State.OFF, f"{_NOT_CHOSEN} in {classes} so far")
    if verdict.state is State.ON:
        return verdict
    if gpu.arch is None:
        return Verdict(State.OFF, f"the architecture of {gpu.name} is not known")
    if conditions.are_on(gpu):
        return Verdict(State.TRIAL, "measured at first use" + ("" if gpu.is_gpu else " on a GPU"))
    if settings.TRIAL in settings.current.disabled:
        return Verdict(State.OFF, f"{verdict.reason}, and trials are disabled")
    return Verdict(State.OFF, f"{verdict.reason}; `tune` may find one")
