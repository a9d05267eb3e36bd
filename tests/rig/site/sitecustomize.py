"""Brings the stand-ins into a fresh Python, so that an unchanged script needs no set-up."""

import rig_stand_ins

rig_stand_ins.install()
