"""The engines that the targets compare, each in a process of its own."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from dataclasses import dataclass, field
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
SHORT, MEDIUM, LONG = 512, 8192, 32000
TUNED_CARDS = ("gfx1100", "gfx1201")
"""vLLM has tuned its Triton attention for these, and their targets are lower."""
OTHER_BACKENDS = {"triton": "TRITON_ATTN", "segmented": "ROCM_SEGMENTED_ATTN"}
PATIENCE = 240
"""Seconds, after which a silent engine counts as hung."""
_TAIL_LINES = 14


@dataclass(eq=False)
class Engine:
    card: str
    role: str
    contexts: tuple[int, ...]
    first_start: Engine | None = None
    """This is a second start, on the caches and the store that that engine left."""
    start_is_compared: bool = False
    """It then warms up alone, and shares no compiled kernel."""
    record: dict[str, Any] = field(default_factory=dict)
    process: subprocess.Popen[bytes] | None = None

    @property
    def name(self) -> str:
        return f"{self.card}-{self.role}{'-again' if self.first_start else ''}"

    @property
    def is_boosted(self) -> bool:
        return self.role == "boosted"

    def launch(self, variables: dict[str, str], log: Path, **options: Any) -> None:
        self.log = log
        self.connection, theirs = Pipe()
        with theirs, log.open("wb") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-m", "benchmarks.engine.worker", str(theirs.fileno())],
                cwd=ROOT,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # So that `stop` ends its compilers too.
            )
        self.send(options | {"backend": OTHER_BACKENDS.get(self.role)})

    def send(self, message: Any) -> None:
        if self.process:
            with contextlib.suppress(OSError):  # `receive` reports its death.
                self.connection.send(message)

    def receive(self) -> Any:
        """None once the engine has died or hung. The others carry on."""
        if not self.process:
            return None
        try:
            if self.connection.poll(PATIENCE):
                return self.connection.recv()
            self.fail(f"no answer in {PATIENCE} s")
        except (EOFError, OSError):
            self.fail("it exited")
        return None

    def fail(self, cause: str) -> None:
        self.record["error"] = cause
        self.stop()
        lines = self.log.read_text(encoding="utf-8", errors="replace").splitlines()
        tail = "\n".join(f"  | {line[:200]}" for line in lines[-_TAIL_LINES:])
        print(f"{self.name}: {cause}. {self.log} ends:\n{tail}", flush=True)

    def ask(self, *command: Any) -> Any:
        self.send(command)
        return self.receive()

    def stop(self) -> None:
        if self.process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.process = None


def _pair(card: str, contexts: tuple[int, ...]) -> list[Engine]:
    return [Engine(card, role, contexts, start_is_compared=True) for role in ("stock", "boosted")]


def engines_for(cards: list[str]) -> list[Engine]:
    """The first card also meets the other backends, and starts twice."""
    main, *others = cards
    pair = _pair(main, (SHORT, MEDIUM, LONG))
    return [
        *pair,
        *(Engine(main, role, (LONG,)) for role in OTHER_BACKENDS),
        *(Engine(main, first.role, (), first, start_is_compared=True) for first in pair),
        *(engine for card in others for engine in _pair(card, (SHORT, LONG))),
    ]


def variables_for(engine: Engine, scratch: Path, *, simulated: bool) -> dict[str, str]:
    """Gives it an empty store and empty caches."""
    folder = scratch / (engine.first_start or engine).name
    (folder / "tmp").mkdir(parents=True, exist_ok=True)
    ours = {
        "TMPDIR": folder / "tmp",  # The trials' lock lies there.
        "ROCM_BOOST_HOME": folder / "store",
        "VLLM_CACHE_ROOT": folder / "vllm",
        "TORCHINDUCTOR_CACHE_DIR": folder / "inductor",
        "TRITON_CACHE_DIR": (folder if engine.start_is_compared else scratch) / "triton",
    }
    if simulated:
        ours["RIG_CARD"] = engine.card
    if not engine.is_boosted:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("ROCM_BOOST_")}
        ours["ROCM_BOOST_DISABLE"] = "all"
    else:
        inherited = {"ROCM_BOOST_LOG": "info", **os.environ}
        if simulated:
            ours["ROCM_BOOST_ARCH"] = engine.card
    return inherited | {name: str(value) for name, value in ours.items()}
