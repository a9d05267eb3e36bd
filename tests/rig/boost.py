"""Run part of a test with the patches on, inside the pytest process."""

import contextlib
import logging
import os

from rocm_boost import log, runtime
from rocm_boost.patches import PATCHES
from rocm_boost.state import process

BY_NAME = {patch.name: patch for patch in PATCHES}


class Boost(logging.Handler):
    """What the package has done and said since `boosted` began."""

    def __init__(self):
        super().__init__()
        self.records = []

    def emit(self, record):
        self.records.append(record)

    def said(self, level):
        return [record.getMessage() for record in self.records if record.levelno == level]

    @property
    def warnings(self):
        return self.said(logging.WARNING)

    @staticmethod
    def calls(patch):
        """At the hosts' sites. `torch.sdpa` would hide one that has stopped working."""
        assert not process.tally(patch, "torch.sdpa").calls, "a call got past the hosts' sites"
        return process.calls(patch)


@contextlib.contextmanager
def boosted(**variables):
    """Like a new process with these variables: `boosted(arch="gfx1151", enable="gemm")`."""
    environ = {f"ROCM_BOOST_{name.upper()}": value for name, value in variables.items() if value}
    environ.setdefault("ROCM_BOOST_HOME", os.environ["ROCM_BOOST_HOME"])
    process.forget()
    boost, level = Boost(), log.logger.level
    log.logger.addHandler(boost)
    try:
        with runtime.using(runtime.read_settings(environ)):
            yield boost
    finally:
        log.logger.removeHandler(boost)
        log.logger.setLevel(level)


def no_limits(*patches):
    """A value for ROCM_BOOST_SET that lets these patches take small calls."""
    return ",".join(f"{name}.{limit.name}=0" for name in patches for limit in BY_NAME[name].limits)
