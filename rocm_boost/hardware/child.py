"""Runs GPU code in a child process, where a crashing or hanging driver is only a finding."""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import pkgutil
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Generator, Mapping, Sequence
from typing import IO, Any

from rocm_boost import log
from rocm_boost.hardware import pipe

_GRACE_SECONDS = 5.0
_POLL_SECONDS = 0.5
# The path comes first, so that the child finds the same torch as we do and nothing else.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve()"


class ChildFailed(Exception):
    """The child raised, crashed or hung. The message says which."""


class ChildHung(ChildFailed):
    pass


class NoChild(ChildFailed):
    """No child could be started, which says nothing about the GPU."""


def answers(
    function: str,
    arguments: Sequence[object],
    seconds: float,
    variables: Mapping[str, str] | None = None,
) -> Generator[Any, None, None]:
    """What the generator `module:function` yields in a child, allowing `seconds` for each value.

    Values travel as JSON. The child runs none of our patches, and dies when this is closed.
    """
    process = _start(json.dumps([function, arguments, seconds]), variables or {})
    lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    try:
        threading.Thread(target=_forward, args=(process.stdout, lines), daemon=True).start()
        while "value" in (message := _next_message(process, lines, seconds)):
            yield message["value"]
        if "error" in message:
            raise ChildFailed(f"raised {message['error']}")
    finally:
        kill(process)


def _start(request: str, variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
    # A frozen or embedded program's executable is not Python, and would start the program again.
    name = os.path.basename(sys.executable or "").lower()
    if getattr(sys, "frozen", False) or "python" not in name:
        raise NoChild("this program cannot start another Python")
    try:
        return subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, request, *map(str, sys.path)],
            env={**os.environ, **variables, "ROCM_BOOST_DISABLE": "all", "ROCM_BOOST_LOG": "off"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # So that whatever it starts can be killed with it.
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    except (OSError, ValueError) as error:
        raise NoChild(f"cannot start Python: {error}") from error


def _forward(output: IO[bytes], lines: queue.SimpleQueue[str | None]) -> None:
    for line in pipe.lines(output):
        lines.put(line)
    lines.put(None)


def _next_message(
    process: subprocess.Popen[bytes], lines: queue.SimpleQueue[str | None], seconds: float
) -> dict[str, Any]:
    deadline, last_words, is_dead = time.monotonic() + seconds, "", False
    while (left := deadline - time.monotonic()) > 0:
        try:
            line = lines.get(timeout=min(left, _POLL_SECONDS))
        except queue.Empty:
            # A process that the child started may hold the pipe open after its death.
            if is_dead:
                break
            is_dead = process.poll() is not None
            continue
        if line is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(min(left, _GRACE_SECONDS))
            break
        if pipe.is_message(line):
            with contextlib.suppress(ValueError):
                return pipe.message_in(line)
        last_words = line or last_words
    code = process.poll()
    if code is None:
        raise ChildHung(f"hung for {seconds:g} s")
    raise ChildFailed(pipe.describe_crash(code, last_words))


def kill(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if sys.platform != "win32":
            os.killpg(process.pid, signal.SIGKILL)
        elif process.poll() is None:
            command = ["taskkill", "/F", "/T", "/PID", str(process.pid)]
            subprocess.run(command, capture_output=True, timeout=_GRACE_SECONDS, check=False)
    # A process that is stuck in the driver outlives even this.
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        process.kill()
        process.wait(_GRACE_SECONDS)


def serve() -> None:
    """The child's side."""
    function, arguments, seconds = json.loads(sys.argv[1])

    def wind_watchdog() -> None:
        """Ends a hung child whose parent has been killed. It needs no interpreter lock."""
        faulthandler.dump_traceback_later(min(seconds + _GRACE_SECONDS, 10**6), exit=True, file=2)

    def send(**message: object) -> None:
        pipe.send(**message)
        wind_watchdog()

    wind_watchdog()
    try:
        for value in pkgutil.resolve_name(function)(*arguments):
            send(value=value)
    except BaseException as error:
        send(error=log.summary(error))
    else:
        send()
    os._exit(0)  # A driver's clean-up can hang or crash too.
