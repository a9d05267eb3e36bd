"""Tells the user of a site that was left alone, loudly if their card needed a repair there."""

from __future__ import annotations

from collections.abc import Sequence

from rocm_boost import log
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.hardware import devices
from rocm_boost.hardware.devices import Device
from rocm_boost.runtime.installation import Attempt
from rocm_boost.state import process
from rocm_boost.verdicts import State, Verdict


class Notices:
    """Most cards need no repair, so a notice waits until torch has started the GPUs."""

    def __init__(self) -> None:
        self._gpus: Sequence[Device] | None = None
        self._waiting: list[tuple[Dispatcher, Verdict]] = []
        self._warned: set[tuple[str, str]] = set()

    def await_gpus(self) -> None:
        """Asked once, beforehand: a host's import must not wait for torch's start-up lock."""
        self._gpus = None
        if not any(each.repairs_for([]) for each in process.dispatchers.values()):
            return
        try:
            if process.settings.arch:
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

    def tell_of(self, dispatcher: Dispatcher, attempt: Attempt) -> None:
        verdict = attempt.verdict
        if verdict is None or verdict.state is State.ON:
            return
        if attempt.lacks_wrapt:  # It concerns every host, imported or not.
            risk = "No host is patched, so repairs are missing and output may be wrong"
            log.warn_once("wrapt", "%s. %s", verdict.reason, risk)
            return
        repairs = [each for each in dispatcher.patches if each.patch.mends_output]
        if not dispatcher.repairs_for([]) or any(each.is_enabled for each in repairs):
            self._say(dispatcher, verdict, self._gpus or [])
            return
        self._waiting.append((dispatcher, verdict))
        if self._gpus is not None:
            self._found(self._gpus)

    def _found(self, gpus: Sequence[Device]) -> None:
        self._gpus = gpus
        while True:
            try:
                dispatcher, verdict = self._waiting.pop(0)
            except IndexError:  # Not tested beforehand: another thread may take the last.
                return
            self._say(dispatcher, verdict, gpus)

    def _say(self, dispatcher: Dispatcher, verdict: Verdict, gpus: Sequence[Device]) -> None:
        site, missed = dispatcher.site, dispatcher.repairs_for(gpus)
        failed = verdict.state is State.FAILED
        message = f"left {site.name} alone ({verdict.reason})"
        # One fault that shows at several sites is told once, and again only to add the risk.
        topic = ("install", verdict.reason if failed else site.host)
        if missed:
            self._warned.add(topic)
            risk = f"without {' and '.join(missed)}, output may be wrong"
            log.warn_once((topic, "risk"), "%s; %s", message, risk)
        elif failed and topic not in self._warned:
            log.warn_once(topic, "%s", message)
        else:
            log.info_once(("install", site.name), "%s", message)
