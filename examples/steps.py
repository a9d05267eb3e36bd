"""Numbered steps with live progress. It needs only Python, since nothing is installed yet."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence

REDRAW_SECONDS, LOG_SECONDS = 0.2, 10.0
LINES_OF_CAUSE = 12


class Steps:
    """On a terminal, a line below the step is redrawn. In a pipe, one is added now and then."""

    def __init__(self, total: int) -> None:
        self._total, self._number = total, 0
        self._activity = self._amount = ""
        self._is_live = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"

    def __enter__(self) -> Steps:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
            raise SystemExit(130)

    @contextlib.contextmanager
    def step(self, title: str) -> Iterator[None]:
        self._number += 1
        self._activity = self._amount = ""
        print(f"[{self._number}/{self._total}] {title}", flush=True)
        done = threading.Event()
        ticker = threading.Thread(target=self._tick, args=(done,))
        ticker.start()
        try:
            yield
        finally:
            done.set()
            ticker.join()

    def run(
        self, title: str, command: Sequence[object], env: Mapping[str, str] | None = None
    ) -> str:
        """A step that is one command. Returns its output, or exits with the last of it."""
        lines = []
        child = subprocess.Popen(
            list(map(str, command)),
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        with self.step(title), child:
            for line in filter(None, map(str.rstrip, child.stdout or ())):
                if download := re.fullmatch(r"Progress (\d+) of (\d+)", line):  # From pip.
                    got, size = (int(count) / 1e6 for count in download.groups())
                    self._amount = f"{got:.0f} of {size:.0f} MB  " if size >= 1 else ""
                else:
                    self._activity, self._amount = line.strip(), ""
                    lines.append(line)
        if code := child.returncode:
            ending = f"was killed by signal {-code}" if code < 0 else f"failed with status {code}"
            cause = "".join(f"\n    {line}" for line in lines[-LINES_OF_CAUSE:])
            sys.exit(f"Step {self._number} ({title}) {ending}.{cause}")
        return "\n".join(lines)

    def _tick(self, done: threading.Event) -> None:
        start, width = time.monotonic(), shutil.get_terminal_size().columns - 1
        while not done.wait(REDRAW_SECONDS if self._is_live else LOG_SECONDS):
            line = f"      {time.monotonic() - start:.0f} s  {self._amount}{self._activity}"[:width]
            print(
                f"\r{line:{width}}" if self._is_live else f"{line.rstrip()}\n", end="", flush=True
            )
        if self._is_live:
            print(f"\r{'':{width}}\r", end="", flush=True)
