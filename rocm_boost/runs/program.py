"""Which run of which program this process belongs to. No argument is ever part of a name."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from typing import NamedTuple

_LAUNCHER = re.compile(r"torchrun|torch\.distributed\.(run|launch)|(accelerate|deepspeed)(\..*)?")
_MODULE_OPTION = re.compile(r"-[bBdEiIOPqRsSuvx]*m(.*)")
_INHERITED = re.compile(r"([0-9a-f]{16}):(.*)")
_MAX_NAME = 60


class Run(NamedTuple):
    id: str
    program: str
    """Empty under a launcher, whose workers have the better name."""

    def __str__(self) -> str:
        return f"{self.id}:{self.program}"

    @property
    def is_our_command(self) -> bool:
        return re.fullmatch(r"rocm-boost|rocm_boost(\..*)?", self.program) is not None


def new_run() -> Run:
    name = own_name()
    # Not from `random`, which is the program's to seed and to draw from.
    return Run(os.urandom(8).hex(), "" if _LAUNCHER.fullmatch(name) else name)


def inherited_run(text: str) -> Run | None:
    found = _INHERITED.fullmatch(text)
    return Run(*found.groups()) if found else None


def run_of_siblings() -> Run | None:
    """For a `multiprocessing` worker whose parent has not imported torch, and so named no run."""
    module = sys.modules.get("multiprocessing.process")
    if module is None or (parent := module.parent_process()) is None:
        return None
    # Process numbers repeat, in containers at every start. Each parent draws a new key.
    shared = b"rocm-boost run %d " % parent.pid + module.current_process().authkey
    return Run(hashlib.sha256(shared).hexdigest()[:16], own_name())


def own_name() -> str:
    """The module that was run, or the script's name without its folder."""
    main = sys.modules.get("__main__")
    module = getattr(getattr(main, "__spec__", None), "name", "__main__")
    if module != "__main__":
        name = module.removesuffix(".__main__")
    elif file := getattr(main, "__file__", None):
        # On Windows a console script is an archive: `vllm.exe/__main__.py`.
        name = os.path.basename(re.sub(r"(\.exe)?[/\\]__main__\.py$", "", str(file)))
    else:
        name = _module_being_found() or "python"
    return "".join(filter(str.isprintable, name))[:_MAX_NAME]


def _module_being_found() -> str | None:
    """Under `python -m a.b`, the package `a` may import torch before `__main__` has a name."""
    if getattr(sys, "argv", [])[:1] != ["-m"]:
        return None
    words = iter(sys.orig_argv)
    option = next(filter(None, map(_MODULE_OPTION.fullmatch, words)), None)
    return option and (option[1] or next(words, None))
