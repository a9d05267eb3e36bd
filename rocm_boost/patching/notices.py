"""Tells the user of a seam that was left alone, loudly if their card needed a repair there."""

from __future__ import annotations

from collections.abc import Sequence

from rocm_boost import log, settings
from rocm_boost.hardware import devices
from rocm_boost.hardware.devices import Device
from rocm_boost.patching.records import State, Verdict
from rocm_boost.patching.router import Router

NO_WRAPT = "cannot load wrapt"


class Notices:
    """Most cards need no repair, and which card this is shows only when torch starts it."""

    def __init__(self) -> None:
        self._gpus: Sequence[Device] | None = None
        self._waiting: list[tuple[Router, Verdict]] = []
        self._warned: set[tuple[str, str]] = set()

    def await_gpus(self) -> None:
        """Asked once, beforehand: a host's import must not wait for torch's start-up lock."""
        self._gpus = None
        try:
            if settings.current.arch:
                self._found([devices.get(devices.CPU)])
            else:
                devices.when_started(self._found)
        except Exception as error:
            log.debug("cannot wait for the GPUs: %r", error)
            self._found([])

    def forget(self) -> None:
        self._gpus = None
        self._waiting.clear()
        self._warned.clear()

    def left_alone(self, router: Router, verdict: Verdict) -> None:
        if verdict.reason.startswith(NO_WRAPT):  # It concerns every seam, seen or not.
            risk = "No host is patched, so repairs are missing and output may be wrong"
            log.warn_once(NO_WRAPT, "%s. %s", verdict.reason, risk)
            return
        repairs = [member for member in router.members if member.patch.mends_output]
        if not router.repairs_for([]) or any(member.is_enabled for member in repairs):
            self._say(router, verdict, self._gpus or [])
            return
        self._waiting.append((router, verdict))
        if self._gpus is not None:
            self._found(self._gpus)

    def _found(self, gpus: Sequence[Device]) -> None:
        self._gpus = gpus
        while True:
            try:
                router, verdict = self._waiting.pop(0)
            except IndexError:  # Not tested beforehand: another thread may take the last.
                return
            self._say(router, verdict, gpus)

    def _say(self, router: Router, verdict: Verdict, gpus: Sequence[Device]) -> None:
        seam, missed = router.seam, router.repairs_for(gpus)
        failed = verdict.state is State.FAILED
        message = f"left {seam.name} alone ({verdict.reason})"
        # One fault that shows at several seams is told once, and again only to add the risk.
        topic = ("apply", verdict.reason if failed else seam.host)
        if missed:
            self._warned.add(topic)
            risk = f"without {' and '.join(missed)}, output may be wrong"
            log.warn_once((topic, "risk"), "%s; %s", message, risk)
        elif failed and topic not in self._warned:
            log.warn_once(topic, "%s", message)
        else:
            log.info_once(("apply", seam.name), "%s", message)
