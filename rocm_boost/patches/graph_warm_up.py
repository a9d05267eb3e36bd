"""A server freezes its choices into graphs at start-up, so they must be measured before that.

This is a load-time change: its sites, in `hosts/`, do the work.
"""

from __future__ import annotations

from rocm_boost.dispatch.patch import Patch

PATCH = Patch("graph-warm-up", "Times a server's calls by replay before it captures them")
