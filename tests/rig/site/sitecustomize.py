"""Brings the stand-ins into a fresh Python, so that an unchanged script needs no set-up."""

import atexit
import gc

import rig_stand_ins

rig_stand_ins.install()

# Most children only import a host, and would spend a quarter of their time collecting garbage.
gc.set_threshold(100_000)
atexit.register(gc.freeze)
