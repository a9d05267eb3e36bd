"""What the installed vLLM's encoder attention would launch on a given RDNA card.

vLLM fixes its platform at import, so its one file is run here beside stand-ins for its imports.
"""

from __future__ import annotations

import importlib.util
import math
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import triton
import triton.language as tl

_FILE = "v1/attention/ops/triton_prefill_attention.py"


def vllm_launch(
    arch: str, *args: Any, **kwargs: Any
) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The kernel and its arguments, for `context_attention_fwd(*args, **kwargs)`."""
    platform = SimpleNamespace(
        is_rocm=lambda: True,
        is_cuda=lambda: False,
        is_xpu=lambda: False,
        is_cuda_alike=lambda: True,
        has_device_capability=lambda _: True,
    )
    stand_ins = {
        "vllm.platforms": SimpleNamespace(current_platform=platform),
        "vllm.platforms.rocm": SimpleNamespace(
            on_gfx1x=lambda: True, on_gfx1151=lambda: arch == "gfx1151"
        ),
        "vllm.triton_utils": SimpleNamespace(triton=triton, tl=tl),
        "vllm.utils.math_utils": SimpleNamespace(RCP_LN2=1 / math.log(2)),
        "vllm.utils.mem_utils": SimpleNamespace(get_max_shared_memory_bytes=lambda: 65536),
    }
    package = importlib.util.find_spec("vllm")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("the comparison needs vLLM: pip install --no-deps vllm")
    spec = importlib.util.spec_from_file_location("baseline", Path(package.origin).parent / _FILE)
    assert spec is not None
    assert spec.loader is not None
    module: Any = importlib.util.module_from_spec(spec)
    with mock.patch.dict(sys.modules, stand_ins):
        spec.loader.exec_module(module)
        with mock.patch.object(module, "_fwd_kernel", mock.MagicMock()) as recorder:
            module.context_attention_fwd(*args, **kwargs)
    call = recorder.__getitem__.return_value.call_args
    return module._fwd_kernel, call.args, dict(call.kwargs)
