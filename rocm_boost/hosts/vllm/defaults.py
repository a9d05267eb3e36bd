"""Which sites vLLM reaches on a card when the user chooses nothing, read from its source.

Each function returns why the defaults pass a site by, or None if they reach it.
"""

from __future__ import annotations

import os
import re

from rocm_boost import installed

_PLATFORM = "vllm.platforms.rocm"


def _default_backend(arch: str) -> str:
    source = installed.source(_PLATFORM) or ""
    if "prefill_decode_attention" in source.lower():  # Older releases, where ROCM_ATTN is opt-in.
        return "TRITON_ATTN"
    is_swapped = "triton_idx" in source and arch in ("gfx1100", "gfx1201")
    return "TRITON_ATTN" if is_swapped else "ROCM_ATTN"


def _unless_backend(needed: str, arch: str) -> str | None:
    default = _default_backend(arch)
    return None if default == needed else f"vLLM's default here is {default}"


def unified(arch: str) -> str | None:
    return _unless_backend("TRITON_ATTN", arch)


def text_prefill(arch: str) -> str | None:
    return _unless_backend("ROCM_ATTN", arch)


def w4a16(arch: str) -> str | None:
    if not arch.startswith(("gfx11", "gfx12")):
        return "vLLM uses this kernel only on gfx11 and gfx12"
    return None


def vision_sdpa(arch: str) -> str | None:
    if not installed.folder("flash_attn"):
        return None
    source = installed.source(_PLATFORM) or ""
    if arch in ("gfx90a", "gfx942", "gfx950") or (arch == "gfx1250" and "on_cdna()" in source):
        is_taken = True
    elif not arch.startswith(("gfx11", "gfx12")):
        is_taken = False
    elif "flash_attn_triton_available" in source:
        is_taken = os.environ.get("FLASH_ATTENTION_TRITON_AMD_ENABLE") == "TRUE"
    else:
        is_taken = bool(re.search(r'on_gfx1x\(\)\)\s+and find_spec\("flash_attn"\)', source))
    return "vLLM's vision towers use the installed flash_attn" if is_taken else None
