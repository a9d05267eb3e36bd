"""Has a server count the scratch memory of `paged-attention` before it sizes its cache."""

from __future__ import annotations

from rocm_boost.dispatch.patch import Patch

PATCH = Patch("memory-reserve", "Has vLLM count our kernels' scratch memory as it sizes its cache")
