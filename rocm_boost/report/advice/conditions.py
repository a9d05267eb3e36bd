"""What the rows of the table ask beyond card, system and versions. In doubt, each says no."""

from __future__ import annotations

import os
import re

from rocm_boost import installed
from rocm_boost.patches import aotriton
from rocm_boost.report.advice import system
from rocm_boost.settings import flag

# Of an environment variable, given its name.


def _value(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def is_unset(name: str) -> bool:
    return not _value(name)


def is_empty(name: str) -> bool:
    return os.environ.get(name) == ""


def is_on(name: str) -> bool:
    return flag(name) is True


def is_fast_find_mode(name: str) -> bool:
    return _value(name) in ("fast", "2")


def expands_segments(name: str) -> bool:
    return re.search(r"expandable_segments\s*:\s*true", _value(name)) is not None


def expands_and_limits_splits(name: str) -> bool:
    return expands_segments(name) and "max_split_size_mb" in _value(name)


def allows_ll_protocol(name: str) -> bool:
    """RCCL takes a list of protocols, or after a `^` those to leave out."""
    words = re.findall(r"\^|\w+", _value(name))
    return not words or ("ll" in words) != (words[0] == "^")


# Of the installed files and the calling program, given the card.


def _source_has(module: str, pattern: str) -> bool:
    return re.search(pattern, installed.source(module) or "", re.MULTILINE) is not None


def _cudnn(option: str) -> object:
    """None until the calling program has imported torch."""
    return getattr(getattr(installed.imported("torch", "backends"), "cudnn", None), option, None)


def benchmarks_convolutions(card: str) -> bool:
    return bool(_cudnn("benchmark"))


def miopen_lacks_headers(card: str) -> bool:
    return _cudnn("enabled") is not False and system.has_msvc() is False


def triton_lacks_compiler(card: str) -> bool:
    # triton-windows made do with its own TinyCC, until it came to prefer ROCm's clang-cl.
    build = installed.source("triton.runtime.build") or ""
    uses_tinycc = "tcc" in build and "clang-cl" not in build
    return not uses_tinycc and system.has_msvc() is False


def lacks_attention_images(card: str) -> bool:
    return installed.aotriton_has_images(card) is False


def attention_is_held_back(card: str) -> bool:
    version = installed.aotriton_version()
    return version is not None and aotriton.is_experimental(card, version)


def experts_use_grouped_mm(card: str) -> bool:
    return _source_has("transformers.integrations.moe", "grouped_mm")


def torchao_lacks_distributed(card: str) -> bool:
    # An import under a guard is indented, so a release that has mended this does not match.
    is_needed = _source_has(
        "torchao.float8.distributed_utils", r"^(from|import) torch\.distributed\."
    )
    return is_needed and installed.torch_has_distributed() is False


def lacks_amdsmi(card: str) -> bool:
    return not installed.has_module("amdsmi")


def has_wrong_aiter(card: str) -> bool:
    return installed.folder("aiter") is not None and not installed.has_aiter()


def sglang_lacks_aiter(card: str) -> bool:
    module = "sglang.srt.layers.quantization.quark_int4fp8_moe"
    return not installed.folder("aiter") and _source_has(module, r"^if _is_hip:\s+from aiter\b")


def aiter_lacks_rows(card: str) -> bool:
    return installed.has_aiter() and not installed.aiter_has_rows(card)
