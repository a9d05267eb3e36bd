"""One site's changes to its host's modules: preparing them, applying them, and undoing them."""

from __future__ import annotations

import re
from types import ModuleType
from typing import NamedTuple

from rocm_boost import installed, log
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.patching.swaps import Moved, NoWrapt, Swaps
from rocm_boost.state import process
from rocm_boost.verdicts import State, Verdict


class Attempt(NamedTuple):
    """What came of one module at one site. One that does not concern the site has no verdict."""

    module: ModuleType | None
    verdict: Verdict | None = None
    swaps: Swaps | None = None
    lacks_wrapt: bool = False


class Installation:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher, self.site = dispatcher, dispatcher.site
        self._attempts: dict[str, Attempt] = {}
        self._applied: list[Swaps] = []
        """Also those from before a module's reload, which live on where imported by name."""
        self._not_undone: dict[str, Attempt] = {}
        """Those whose wrapper we could not take out, because someone else's holds it."""

    def covers(self, name: str) -> bool:
        further = self.site.further_modules
        return name in self.site.modules or bool(further and re.fullmatch(further, name))

    def has_seen(self, name: str, module: ModuleType | None) -> bool:
        attempt = self._attempts.get(name)
        return attempt is not None and attempt.module is module

    def forget(self, name: str) -> None:
        """The module has run its body again, so its objects are new."""
        self._attempts.pop(name, None)
        self._not_undone.pop(name, None)

    def prepare(self, name: str, module: ModuleType) -> Attempt:
        """Build the module's swaps, and change nothing."""
        site, earlier = self.site, self._not_undone.get(name)
        if earlier and earlier.module is module:
            return earlier  # A second wrapper would lie on top of our first.
        is_further = name not in site.modules
        if is_further and not re.search(site.marker, installed.source_of(module) or ""):
            return Attempt(module)
        swaps = Swaps()
        try:
            site.install(module, swaps, self.dispatcher)
        except Moved as moved:
            return Attempt(module, Verdict(State.UNSUPPORTED, str(moved)))
        except NoWrapt as error:
            return Attempt(module, Verdict(State.FAILED, str(error)), lacks_wrapt=True)
        except Exception as error:
            return Attempt(module, Verdict(State.FAILED, log.summary(error)))
        return Attempt(module, Verdict(State.ON, "patched"), swaps)

    def commit(self, name: str, attempt: Attempt) -> Attempt:
        """Apply the attempt's swaps, if it has any, and record how that went."""
        if attempt.swaps is not None:
            try:
                attempt.swaps.apply()
            except Exception as error:
                attempt = Attempt(attempt.module, Verdict(State.FAILED, log.summary(error)))
        if attempt.swaps is not None and attempt.swaps not in self._applied:
            self._applied.append(attempt.swaps)
        self._attempts[name] = attempt
        if attempt.verdict is not None:
            self._publish_verdict()
        return attempt

    def undo(self) -> None:
        self._applied = [swaps for swaps in reversed(self._applied) if not swaps.undo()][::-1]
        attempts = self._not_undone | self._attempts
        self._not_undone = {n: a for n, a in attempts.items() if a.swaps in self._applied}
        # `bench` switches often, and a host has hundreds of modules that need no second look.
        self._attempts = {n: a for n, a in attempts.items() if self.covers(n) and not a.verdict}
        process.sites.pop(self.site.name, None)

    def _publish_verdict(self) -> None:
        # A further module that only mentions the target says nothing of the site.
        verdicts = [
            verdict
            for name, attempt in self._attempts.items()
            if (verdict := attempt.verdict)
            and (name in self.site.modules or verdict.state is not State.UNSUPPORTED)
        ]
        if verdicts:  # One patched module does not make up for another that could not be.
            process.sites[self.site.name] = min(verdicts, key=lambda v: v.state is State.ON)
