"""Stands in for the workers' program, with no torch: an output is a number, and a time is given.

The script maps a side to its settings. A method's name among them is a fault, or a list of what
happens at each call of that method.
"""

import json
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace


class Program:
    def __init__(self, script):
        script = json.loads(script)
        self.side = "stock" if os.environ.get("ROCM_BOOST_DISABLE") == "all" else "boosted"
        self.diary, self.script = Path(script["diary"]), script.get(self.side, {})

    def next(self, name, default=None):
        """A list is used up, and its last entry stays."""
        value = self.script.get(name, default)
        if isinstance(value, list):
            return value.pop(0) if len(value) > 1 else value[0]
        return value

    def note(self, event, **more):
        with self.diary.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"side": self.side, "event": event, **more}) + "\n")

    def turn(self, method, **answer):
        self.note(method, pid=os.getpid())
        print("a host's chatter")
        fault = self.next(method)
        if fault == "hang":
            compiler = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(90)"])
            self.note("hanging", pid=compiler.pid)
            time.sleep(90)
        elif fault == "crash":
            print("Memory access fault by GPU node-1", file=sys.stderr)
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "no memory":
            sys.modules["torch"] = SimpleNamespace(cuda=SimpleNamespace(OutOfMemoryError=OSError))
            raise RuntimeError("HIP out of memory. Tried to allocate 9 GiB")
        elif fault == "raise":
            raise RuntimeError(f"cannot open {Path.home()}/models/x.so or {os.environ['TMPDIR']}/y")
        elif fault:
            time.sleep(fault)
        told = {"patches": {"conv3d": 7, "rope": 9}, "variables": ["miopen"], "trial_seconds": 4.0}
        return {**answer, **told, "failure": self.next("failure")}

    def load(self, _shape):
        self.note("variables", variables=dict(os.environ))
        return self.turn("load", seconds=2.0)

    def run(self, _job, path):
        output = float(self.next("output", 1))
        Path(path).write_text(str(output))
        return self.turn("run", seconds=self.next("first", 1.0), is_finite=math.isfinite(output))

    def run_reference(self, _job, path):
        self.turn("run_reference")
        if (output := self.next("reference")) is None:
            return None
        Path(path).write_text(str(output))
        return math.isfinite(float(output))

    def sample(self, _job):
        seconds = self.next("seconds", 0.03 if self.side == "stock" else 0.01)
        peak, had_trial = 2048 if self.side == "stock" else 1024, self.next("had_trial", False)
        return self.turn("sample", times=[seconds, seconds / 2], peak_mib=peak, had_trial=had_trial)

    def difference(self, *paths):
        output, expected = (float(Path(path).read_text()) for path in paths)
        return abs(output - expected) if math.isfinite(output - expected) else None
