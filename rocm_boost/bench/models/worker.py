"""A child process that answers calls, each by a deadline, and never outlives its parent."""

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
from collections.abc import Mapping
from typing import IO, Any

from rocm_boost import console, log
from rocm_boost.hardware import child, devices, pipe
from rocm_boost.tuning import timer

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 5.0
# The path comes last, so that the child finds the same torch as we do and nothing else.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import serve; serve()"


class Stopped(Exception):
    """The worker will answer no more. The message follows its name, as in "stock crashed"."""


class Late(Stopped):
    pass


class OutOfMemory(Stopped):
    pass


class Broken(Stopped):
    """It raised an error, or crashed."""


class Worker:
    def __init__(
        self, servant: str, subject: str, variables: Mapping[str, str], last_deadline: float
    ) -> None:
        """Starts a child that has an object of the class `servant`, made from `subject`."""
        request = json.dumps([servant, max(last_deadline - timer.clock(), 0)])
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-c", _PROGRAM, request, subject, *sys.path],
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # So that its compilers can be killed with it.
        )
        self._is_echoed = variables.get("ROCM_BOOST_LOG", "").lower() in ("info", "debug")
        self._answers: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._last_words, self._asked_at, self._is_closed = "", timer.clock(), False
        self._reader = threading.Thread(target=self._read, args=[self._process.stdout], daemon=True)
        self._reader.start()

    def ask(self, method: str, *arguments: object) -> None:
        assert self._process.stdin is not None
        self._asked_at = timer.clock()
        with contextlib.suppress(OSError):  # `answer` reports its death.
            self._process.stdin.write(json.dumps([method, arguments]).encode() + b"\n")
            self._process.stdin.flush()

    def answer(self, deadline: float, task: str = "finish") -> Any:
        """Raises Stopped, and then has ended the child. A late one "did not `task`"."""
        try:
            message = self._next_message(deadline, task)
            if message.get("is_out_of_memory"):
                raise OutOfMemory("ran out of memory")
            if "error" in message:
                raise Broken(f"raised {message['error']}")
        except Stopped:
            self.close()
            raise
        return message["value"]

    def close(self) -> None:
        if not self._is_closed:  # Its number may be another process's by now.
            child.kill(self._process)
            self._is_closed = True
            assert self._process.stdin is not None
            with contextlib.suppress(OSError):
                self._process.stdin.close()

    def _next_message(self, deadline: float, task: str) -> dict[str, Any]:
        while (code := self._process.poll()) is None:
            with contextlib.suppress(queue.Empty):
                return self._answers.get(timeout=_POLL_SECONDS)  # Windows sees Ctrl-C only between.
            if timer.clock() >= deadline:
                raise Late(f"did not {task} in {timer.clock() - self._asked_at:.0f} s")
        self.close()  # What it has started may hold the pipe open.
        self._reader.join(1)
        with contextlib.suppress(queue.Empty):
            return self._answers.get_nowait()
        raise Broken(pipe.describe_crash(code, self._last_words))

    def _read(self, output: IO[bytes]) -> None:
        for line in pipe.lines(output):
            if pipe.is_message(line):
                with contextlib.suppress(ValueError):
                    self._answers.put(pipe.message_in(line))
                self._last_words = ""
            elif line:
                self._last_words = line
                if self._is_echoed:
                    console.error(line.removeprefix("rocm-boost: "))


def serve() -> None:
    """The child's side."""
    (servant, seconds), subject = json.loads(sys.argv[1]), sys.argv[2]
    # For a hung child whose parent has been killed. This needs no interpreter lock.
    faulthandler.dump_traceback_later(seconds + _GRACE_SECONDS, exit=True, file=2)
    # Away from the standard input: on Windows, a thread that waits there blocks loading a DLL.
    requests = os.fdopen(os.dup(0), "rb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, calls), daemon=True).start()
    try:
        served = pkgutil.resolve_name(servant)(subject)
        while True:
            method, arguments = json.loads(calls.get())
            pipe.send(value=getattr(served, method)(*arguments))
    except BaseException as error:
        is_out_of_memory = "torch" in sys.modules and devices.is_out_of_memory(error)
        log.info("the worker stopped", exc_info=True)
        pipe.send(error=log.summary(error), is_out_of_memory=is_out_of_memory)
    os._exit(1)  # A driver's clean-up can hang or crash too.


def _listen(requests: IO[bytes], calls: queue.SimpleQueue[bytes]) -> None:
    """The pipe ends when the parent does, even if that was killed outright."""
    for line in requests:
        calls.put(line)
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)
    os._exit(1)
