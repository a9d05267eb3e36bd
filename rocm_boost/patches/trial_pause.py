"""While a server profiles memory, a trial's scratch buffers would shrink its KV cache for good.

This is a load-time change: its sites, in `hosts/`, do the work.
"""

from __future__ import annotations

from rocm_boost.dispatch.patch import Patch

PATCH = Patch("trial-pause", "Holds trials back while a server profiles memory")
