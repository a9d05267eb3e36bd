"""Hugging Face Transformers."""

from __future__ import annotations

from rocm_boost.dispatch.site import Host
from rocm_boost.hosts._common import sdpa_site

SDPA = sdpa_site(
    "transformers.sdpa",
    "transformers.integrations.sdpa_attention",
    further_modules=r"transformers\.models\.\w+\.modeling_\w+",
)

HOST = Host("transformers", "Transformers", ("4.57.1", "5.27.1"), (SDPA,))
