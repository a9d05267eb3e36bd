"""A host that picks which variables its workers get would drop ours, kill switches included.

This is a load-time change: its sites, in `hosts/`, do the work.
"""

from __future__ import annotations

from rocm_boost.dispatch.patch import Patch

PATCH = Patch(
    "worker-settings",
    "Passes the ROCM_BOOST variables on to a server's workers",
    survives_disable_all=True,
)
