"""For the wrapper of a load-time change, whose site serves one patch and no kind of call."""

from __future__ import annotations

from collections.abc import Callable

from rocm_boost import log
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.dispatch.patch import SUPPORT, Patch
from rocm_boost.hardware.devices import Device
from rocm_boost.state import process
from rocm_boost.tuning import signals


def is_needed_on(dispatcher: Dispatcher, find_card: Callable[[], Device | None]) -> bool:
    """`is_active`, for a patch with a gate. `find_card` gives None if the card is not known."""
    patch, site = _patch_of(dispatcher), dispatcher.site.name
    if not dispatcher.is_active or patch.gate is None or patch.name in process.settings.enabled:
        return dispatcher.is_active
    try:
        arch = card.arch if (card := find_card()) else None
    except Exception as error:
        cause = process.tally(patch.name, site).failure = signals.our_failure(error)
        process.note_activity()
        message = "%s failed at %s (%s). The stock code runs instead"
        log.warn_once(("failed", patch.name), message, patch.name, site, cause)
        return False
    if arch not in patch.gate:
        message = "%s declined at %s: %s is not known to need it"
        log.debug_once((patch.name, arch), message, patch.name, site, arch or "this card")
    return arch in patch.gate


def count_use(dispatcher: Dispatcher) -> None:
    patch, site = _patch_of(dispatcher), dispatcher.site.name
    process.tally(patch.name, site).calls += 1
    if patch.kind != SUPPORT:
        process.note_activity()
    log.info_once(patch.name, "%s took effect at %s", patch.name, site)


def _patch_of(dispatcher: Dispatcher) -> Patch:
    assert isinstance(dispatcher.site.serves, Patch)
    return dispatcher.site.serves
