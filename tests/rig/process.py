"""Fresh Python processes, for everything that is decided once, at start-up or at import."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from tests.rig.machine import ROOT, environment


@dataclass(frozen=True)
class Result:
    stdout: str
    stderr: str
    returncode: int

    @property
    def json(self):
        """The last line of stdout, parsed."""
        assert self.stdout.strip(), f"the child printed nothing; its stderr:\n{self.stderr}"
        return json.loads(self.stdout.strip().splitlines()[-1])


def run(program, *, args=(), check=True, timeout=300, cwd=None, **machine):
    """Run source text, a script's Path, or a list of Python's own arguments (["-m", "name"]).

    The other keywords (env, hosts, card, aiter) are those of `environment`.
    """
    __tracebackhide__ = True
    variables = environment(**machine)
    if isinstance(program, str):
        # A real file, because Triton and multiprocessing's spawn read the source back.
        script = Path(variables["TMPDIR"], "program.py")
        script.write_text(textwrap.dedent(program), encoding="utf-8")
        program = script
    command = [program] if isinstance(program, os.PathLike) else program
    done = subprocess.run(
        [sys.executable, *map(str, command), *map(str, args)],
        env=variables,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=timeout,
        check=False,
    )
    if check and done.returncode:
        raise AssertionError(
            f"the child exited with {done.returncode}\n{done.stdout}\n{done.stderr}"
        )
    return Result(done.stdout, done.stderr, done.returncode)


def run_pytest(*paths, args=(), timeout=900, **options):
    """Run test files in one fresh pytest, so that the same tests can serve another release.

    Fails if a test fails or none is selected.
    """
    __tracebackhide__ = True
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *paths]
    return run(pytest, args=args, timeout=timeout, cwd=ROOT, **options)
