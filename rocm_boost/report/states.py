"""Each patch's state and the reason for it, as `status` reports them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rocm_boost import installed, log, registry, settings
from rocm_boost.dispatch.patch import Patch, Variable
from rocm_boost.dispatch.patch_at_site import PatchAtSite
from rocm_boost.dispatch.site import VARIABLES_SITE, Site
from rocm_boost.hardware import architectures
from rocm_boost.hardware.devices import Device
from rocm_boost.report import measurements
from rocm_boost.runtime import variables
from rocm_boost.state import process
from rocm_boost.tuning import conditions, results
from rocm_boost.tuning.results import STOCK
from rocm_boost.verdicts import State, Verdict, Why

_ORDER = list(State)


def describe(
    patch: Patch, gpus: Sequence[Device], idle: str | None = None, stopped: Verdict | None = None
) -> dict[str, Any]:
    """`gpus` are the AMD or simulated devices. `idle` is why no patch can run here, if none can.

    `stopped` is every site's verdict once the whole package has stopped.
    """
    places = registry.sites_of(patch)
    of_calls = {each.site: each for each in registry.at_its_sites(patch)}
    sites = {}
    for site in places:
        on_card = (
            functools.partial(_on_card, of_calls[site])
            if site in of_calls
            else functools.partial(_at_load_time, patch)
        )
        sites[site.name] = _guarded(_site, patch, site, on_card, gpus, idle)
    if patch.variable:
        sites[VARIABLES_SITE] = _guarded(_variable, patch, patch.variable, gpus, idle)
    for name in sites:
        if stopped or not process.settings.disabled.isdisjoint({patch.name, name}):
            named = "it" if patch.name in process.settings.disabled else name
            sites[name] = stopped or Verdict(State.DISABLED, f"ROCM_BOOST_DISABLE names {named}")
    verdict = _most_active(sites.values() or [Verdict(State.UNSUPPORTED, "no host has its site")])
    told = verdict
    if verdict.state is State.TRIAL:  # Other sites still await their trials.
        told = next((each for each in sites.values() if each.lost_its_trials), verdict)
    missing = [site.host for site in places if not installed.folder(site.host)]
    if verdict.state is State.UNSUPPORTED and missing and len(missing) == len(sites):
        *others, last = ["torch"] if "torch" in missing else dict.fromkeys(missing)
        needed = f"{', '.join(others)} or {last}" if others else last
        told = Verdict(verdict.state, f"needs {needed}")
    return {
        "name": patch.name,
        "summary": patch.summary,
        "kind": patch.kind_on(gpus),
        "state": verdict.state.value,
        "reason": told.text,
        "predicted": told.predicted,
        "calls": process.calls(patch.name),
        "kill_switch": f"ROCM_BOOST_DISABLE={patch.name}",
        "sites": [
            {
                "name": name,
                "state": verdict.state.value,
                "reason": verdict.text,
                "calls": process.tally(patch.name, name).calls,
            }
            for name, verdict in sites.items()
        ],
    }


def _guarded(function: Callable[..., Verdict], *args: Any) -> Verdict:
    try:
        return function(*args)
    except Exception as error:  # The page for bug reports must survive the bug.
        return Verdict(State.FAILED, log.summary(error))


def _most_active(verdicts: Iterable[Verdict]) -> Verdict:
    # Between equals, a site in use says more than another, and what was seen than a prediction.
    return min(verdicts, key=lambda v: (_ORDER.index(v.state), v.is_bypassed, v.predicted))


def _variable(
    patch: Patch, variable: Variable, gpus: Sequence[Device], idle: str | None
) -> Verdict:
    if verdict := variables.decided(patch):
        return verdict
    if not installed.folder("torch"):
        return Verdict(State.UNSUPPORTED, "torch is not installed")
    if idle:
        return Verdict(State.OFF, idle)
    return variables.predict(variable, gpus)._replace(predicted=True)


def _site(
    patch: Patch,
    site: Site,
    on_card: Callable[[Device], Verdict],
    gpus: Sequence[Device],
    idle: str | None,
) -> Verdict:
    tally, installing = process.tally(patch.name, site.name), process.sites.get(site.name)
    if installing and installing.state is not State.ON:
        return installing
    if not installing and (missing := _missing(site)):
        return missing
    if tally.failure:
        return Verdict(State.FAILED, tally.failure)
    if reason := idle or site.users_choice():
        return Verdict(State.OFF, reason)
    if patch.name in process.settings.bad_tiles:
        return Verdict(State.OFF, "ROCM_BOOST_SET gives it an invalid tile")
    models = {(gpu.name, gpu.arch): gpu for gpu in gpus}.values()
    verdicts = [_if_reached(site, gpu, on_card(gpu)) for gpu in models]
    verdict = _most_active(verdicts or [Verdict(State.OFF, "no AMD GPU")])
    if tally.calls and verdict.state is not State.ON:
        return Verdict(State.ON, "it has taken calls in this process")
    if installing:
        return verdict
    # A catch-all site is not installed at import, but when the GPU starts.
    if not site.catch_all and any(name in sys.modules for name in site.modules):
        return Verdict(State.OFF, "imported unseen by the hook; call rocm_boost.activate()")
    return verdict._replace(predicted=True)


def _missing(site: Site) -> Verdict | None:
    if not installed.folder(site.host):
        return Verdict(State.UNSUPPORTED, f"{site.host} is not installed")
    if not site.marker or site.is_present():
        return None
    reason = f"{installed.releases(site.host)} lacks the code that this patches"
    return Verdict(State.UNSUPPORTED, reason, predicted=True)


def _if_reached(site: Site, gpu: Device, verdict: Verdict) -> Verdict:
    """A patch is off where the host's defaults send no calls, and `tune` would not change that."""
    keeps_its_reason = verdict.lost_its_trials or verdict.state is State.UPSTREAM
    cause = not keeps_its_reason and gpu.arch and site.bypassed(gpu.arch)
    return Verdict(State.OFF, cause, is_bypassed=True) if cause else verdict


def _at_load_time(patch: Patch, gpu: Device) -> Verdict:
    if patch.gate is None:
        return Verdict(State.ON, "applied as the host loads")
    if patch.name in process.settings.enabled:
        return Verdict(State.ON, "ROCM_BOOST_ENABLE names it")
    if gpu.arch in patch.gate:
        return Verdict(State.ON, f"known fault on {gpu.arch}")
    return Verdict(State.OFF, f"applies only on {architectures.describe(patch.gate)}")


def _on_card(at_site: PatchAtSite, gpu: Device) -> Verdict:
    patch, arch = at_site.patch, gpu.arch or gpu.name
    is_repair = at_site.is_repair_on(gpu)
    if tuned := _tuned_by_host(at_site, arch):
        verdict = Verdict(State.UPSTREAM, tuned)
    elif at_site.is_enabled:
        verdict = Verdict(State.ON, "ROCM_BOOST_ENABLE names it")
    elif patch.rescue and gpu.arch:
        verdict = Verdict(State.ON, "if attention cannot launch or fit")
    elif gpu.arch in at_site.gate:
        rule = "known fault on" if is_repair else "shipped rule for"
        verdict = Verdict(State.ON, f"{rule} {arch}")
    elif patch.repair:
        verdict = Verdict(State.OFF, f"needed only on {architectures.describe(at_site.gate)}")
    else:
        verdict = Verdict(State.TRIAL, f"no shipped rule for {arch}")
    verdict = at_site.implementation.predict(at_site.site, arch, verdict) or verdict
    if is_repair or verdict.state is State.OFF or (at_site.is_enabled and not tuned):
        return verdict
    if registry.is_batch_invariant():  # No trial runs, and stored results are unused.
        unmeasured = Verdict(State.OFF, "nothing is measured in the host's batch-invariant mode")
        return unmeasured if verdict.state is State.TRIAL else verdict
    return _with_results(at_site, gpu, verdict)


def _tuned_by_host(at_site: PatchAtSite, arch: str) -> str | None:
    """What a real launch has shown, or else what the host's source suggests."""
    site, seen = at_site.site, at_site.tally.declines.get(Why.UPSTREAM)
    if seen or at_site.is_enabled or not at_site.yields_to_host:
        return seen
    return site.upstream(site.source(), arch)


def _with_results(at_site: PatchAtSite, gpu: Device, verdict: Verdict) -> Verdict:
    name = at_site.patch.name
    raced = [
        result
        for result in measurements.holding_for([gpu])
        if result.key.site == at_site.site.name
        and result.choice is not None
        and any(t.candidate.patch == name and t.outcome != results.SKIPPED for t in result.timings)
    ]
    won = [r for r in raced if r.choice and r.choice.patch == name and r.choice not in r.dropped]
    classes = f"{len(raced)} shape class{'' if len(raced) == 1 else 'es'}"
    if won:
        gains = [a / b for r in won if (a := r.ms(STOCK)) and (b := r.ms(r.choice))]
        best = f", up to {max(gains):.2f}x" if gains else ""
        return Verdict(State.ON, f"measured here: chosen in {len(won)} of {classes}{best}")
    if raced and (verdict.state is not State.ON or any(r.within_rule for r in raced)):
        return Verdict(
            State.OFF, f"measured here: not chosen in {classes} so far", lost_its_trials=True
        )
    if verdict.state is State.ON:
        return verdict
    if gpu.arch is None:
        return Verdict(State.OFF, f"the architecture of {gpu.name} is not known")
    if verdict.state is State.UPSTREAM:
        racing = Verdict(State.TRIAL, "races the host's tuned launch at first use")
        return racing if conditions.are_on(gpu) else verdict
    if conditions.are_on(gpu):
        return Verdict(State.TRIAL, "measured at first use" + ("" if gpu.is_gpu else " on a GPU"))
    if settings.TRIAL in process.settings.disabled:
        return Verdict(State.OFF, f"{verdict.reason}, and trials are disabled")
    return Verdict(State.OFF, f"{verdict.reason}; `tune` may find one")
