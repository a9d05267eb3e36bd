"""Everything that the package remembers about this process, in one object."""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rocm_boost.settings import Settings
from rocm_boost.verdicts import Verdict, Why

if TYPE_CHECKING:
    from rocm_boost.dispatch.dispatcher import Dispatcher
    from rocm_boost.hardware.devices import Device
    from rocm_boost.runs.recorder import Recorder
    from rocm_boost.tuning.results import Key
    from rocm_boost.tuning.store import Store


@dataclass
class Tally:
    """What one patch has done at one site."""

    calls: int = 0
    graph_calls: int = 0
    """Those of `calls` that were for a graph. Its replays run no Python, so nobody counts them."""
    estimated_calls: int = 0
    """Those of `calls` that `saved_seconds` is for."""
    saved_seconds: float = 0.0
    best_speedup: float = 0.0
    """In the trials behind its calls. 0 if there was none."""
    failure: str | None = None
    declines: dict[Why, str] = field(default_factory=dict)
    """The first reason of each kind for which it declined a call."""
    warm: set[object] = field(default_factory=set)
    """The calls that it has made outside graph capture, and so may make inside it."""

    def count_from_zero(self) -> None:
        self.calls = self.graph_calls = self.estimated_calls = 0
        self.saved_seconds = 0.0


@dataclass
class TrialWait:
    """How long a shape class has waited for a good moment for its trial."""

    postponements: int = 0
    wasted_seconds: float = 0.0
    until: float = -math.inf
    cause: str | None = None
    """Why its last call had no trial."""


class Thread(threading.local):
    is_warming_up = False
    """A host or the compiler has said that this thread's calls are for a graph."""


class Process:
    def __init__(self) -> None:
        # What is in force. Only `rocm_boost.runtime` changes these.
        self.lock = threading.RLock()
        self.is_running = False
        self.settings = Settings()
        self.variables_read: Mapping[str, str] | None = None
        self.settings_are_pinned = False
        """`runtime.using` chose them, so the environment is not read."""
        self.dispatchers: dict[str, Dispatcher] = {}
        """By site name, because compiled code can hold a name but not an object."""
        self.sites: dict[str, Verdict] = {}
        """How installing went, for each site whose module has been imported."""
        self.variables: dict[str, Verdict] = {}
        """What was decided, for each patch that sets an environment variable."""
        self.replaced_variables: dict[str, str | None] = {}
        """The variables that we have set, each with what it was before: unset or empty."""
        self.recorder: Recorder | None = None
        self.has_unrecorded_activity = False

        # What has been found out. `forget` drops it.
        self.devices: dict[int, Device] = {}
        self.versions: dict[str, str | None] = {}
        self.failed_imports: dict[str, str] = {}
        """The cause, by module. A second try would be slow, and meet a half-imported package."""
        self.logged: dict[Hashable, object] = {}
        self.stores: dict[str | None, Store] = {}
        self.tallies: dict[tuple[str, str], Tally] = {}
        self.obstacles: dict[Why, tuple[str, str]] = {}
        """The first site and reason of each kind that kept every speed-up from a call."""
        self.triton_failure: str | None = None
        self.replays_prompts = False
        """A server's graphs will take prompts too, whatever batch they are captured with."""
        self.launch_failures: dict[tuple[Device, tuple[bool, bool]], dict[str, str]] = {}
        """Why fused backends fail, by card and by whether flash and efficient were on."""
        self.first_fits: dict[tuple[Device, int], bool] = {}
        """By card and bytes: whether the first call of that size fitted in memory."""
        self.did_not_fit: dict[Hashable, int] = {}
        """By signature: the bytes that were free when a convolution ran out of memory."""
        self.overseen: dict[Hashable, tuple[list[float], list[float]]] = {}
        """By class and size: the seconds of the choice and of the runner-up, at full size."""

        self.thread = Thread()
        self.side_streams: dict[int, object] = {}
        self.trial_lock = threading.Lock()
        self.measuring_seconds = 0.0
        """How long the program has waited for trials. Those below count towards limits."""
        self.trial_seconds = 0.0
        self.warm_up_seconds: defaultdict[str, float] = defaultdict(float)
        """The part of `trial_seconds` that each site has spent in warm-ups for graphs."""
        self.sample_seconds = 0.0
        """What trials on samples have cost. They have a limit of their own."""
        self.next_sample_seconds = 0.0
        self.trial_pauses: list[str] = []
        self.trial_waits: defaultdict[Key, TrialWait] = defaultdict(TrialWait)

    def tally(self, patch: str, site: str) -> Tally:
        return self.tallies.get((patch, site)) or self.tallies.setdefault((patch, site), Tally())

    def calls(self, patch: str) -> int:
        return sum(each.calls for (name, _), each in list(self.tallies.items()) if name == patch)

    def note_activity(self) -> None:
        """Something has happened that belongs in the record of this run."""
        if not self.has_unrecorded_activity:
            self.has_unrecorded_activity = True
            if self.recorder:
                self.recorder.wake()

    def note_obstacle(self, site: str, why: Why, reason: str) -> None:
        if why not in self.obstacles:
            self.obstacles[why] = (site, reason)
            self.note_activity()

    def forget_outcomes(self) -> None:
        """Count from zero, and give whatever failed another chance."""
        self.triton_failure = None
        self.launch_failures.clear()
        self.first_fits.clear()
        self.did_not_fit.clear()
        self.overseen.clear()
        self.logged.clear()
        self.obstacles.clear()
        for tally in self.tallies.values():  # In place, since plans hold them.
            vars(tally).update(vars(Tally()))

    def forget(self) -> None:
        """Know no more than a new process does."""
        self.forget_outcomes()
        self.trial_seconds = self.sample_seconds = self.next_sample_seconds = 0.0
        self.measuring_seconds = 0.0
        self.warm_up_seconds.clear()
        self.replays_prompts = False
        for found in (self.devices, self.versions, self.failed_imports, self.stores):
            found.clear()
        self.trial_waits.clear()

    def after_fork(self) -> None:
        # The threads that held these locks do not exist in the child.
        self.lock, self.trial_lock = threading.RLock(), threading.Lock()
        self.trial_seconds = self.sample_seconds = self.measuring_seconds = 0.0
        self.warm_up_seconds.clear()
        for tally in self.tallies.values():
            tally.count_from_zero()
        self.has_unrecorded_activity = False
        if self.recorder:
            self.recorder.after_fork()


process = Process()
