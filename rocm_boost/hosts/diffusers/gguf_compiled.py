"""GGUF weights under `torch.compile`. Only `ROCM_BOOST_ENABLE` puts our op in the graph.

Inductor fuses the stock operations itself, and a trial races only their eager form.
"""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

import torch
from torch import Tensor

from rocm_boost.calls import context, tracing
from rocm_boost.calls.gguf.call import Decoder, GgufCall
from rocm_boost.hosts.diffusers.gguf_route import Router
from rocm_boost.ops.gguf_formats import FORMATS
from rocm_boost.state import process


def route_traced(site: str, module: str, weight: Any, dtype: torch.dtype | None) -> Tensor | None:
    if not _is_enabled(site):
        return None
    data, quant_type = weight.as_tensor(), int(weight.quant_type)
    if context.traced_restriction(data):
        return None
    tracing.note(data, data, None)
    values, nbytes, dtype_name = _result(site, module, quant_type, dtype)
    if not values:
        return None
    columns, dtype = data.size(-1) // nbytes * values, getattr(torch, dtype_name)
    # Inductor drops `as_tensor`. Without a view, the op would get the parameter itself, whose
    # `__torch_function__` would make the output a quantised parameter too.
    output: Tensor = _dequantize(data[None], site, module, quant_type, columns, dtype)
    return output[0]


@context.traced_as_constant
def _is_enabled(site: str) -> bool:
    dispatcher = process.dispatchers[site]
    is_enabled = any(each.is_enabled for each in dispatcher.patches)
    if not is_enabled:
        dispatcher.decline_all("compiled code is left to the compiler, unless it is enabled")
    return is_enabled


@context.traced_as_constant
def _result(
    site: str, module: str, quant_type: int, dtype: torch.dtype | None
) -> tuple[int, int, str]:
    """A block's values and bytes, and the output's dtype. No values if no patch takes the call."""
    dispatcher = process.dispatchers[site]

    def find_out() -> tuple[int, int, str] | None:
        decoder = _router(site, module).decoder(quant_type)
        if not isinstance(decoder, Decoder):
            dispatcher.decline_all(decoder)
            return None
        spec = GgufCall(traced.layouts[0].blank(), decoder, dtype).describe()
        if not dispatcher.when_tracing(lambda: spec, None, is_fixed=False):
            return None
        block = FORMATS[decoder.quant_type]
        return block.values, block.nbytes, spec.dtype

    with tracing.noted() as traced:
        # The op falls back to the eager stock call, which a graph could not capture.
        found = dispatcher.safely(find_out) if traced.layouts and not traced.is_replayed else None
    return found or (0, 0, "")


@functools.cache
def _router(site: str, module: str) -> Router:
    host = sys.modules[module]
    return Router(host, inspect.unwrap(host.dequantize_gguf_tensor), process.dispatchers[site])


@torch.library.custom_op("rocm_boost::routed_gguf", mutates_args=())
def _dequantize(
    data: Tensor, site: str, module: str, quant_type: int, columns: int, dtype: torch.dtype
) -> Tensor:
    router, data = _router(site, module), Tensor._make_subclass(Tensor, data)
    # `__torch_function__` is off here if the op was given the parameter itself after all, and
    # Diffusers 0.35's stock call relies on it.
    with torch._C._EnableTorchFunction():
        weight = router.of_bytes(data, quant_type, dtype)
        return router.stock(data, quant_type).to(dtype).contiguous() if weight is None else weight


@_dequantize.register_fake
def _empty_output(
    data: Tensor, site: str, module: str, quant_type: int, columns: int, dtype: torch.dtype
) -> Tensor:
    return data.new_empty((*data.shape[:-1], columns), dtype=dtype)
