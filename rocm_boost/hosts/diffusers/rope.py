"""Diffusers' shared rotary embedding, and Qwen-Image's with its copies.

Compiled code is left as it is: Inductor fuses the stock operations, with their neighbours too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rocm_boost.calls.rope.spec import RopeSpec
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.dispatch.site import Site
from rocm_boost.patching.swaps import Moved, Swaps, expect_function

if TYPE_CHECKING:
    from torch import Tensor

_SHARED = "diffusers.models.embeddings"
_COPIES = ("apply_rotary_emb_qwen", "_apply_rotary_emb_nucleus")
_OPTIONS = ("use_real", "use_real_unbind_dim", "sequence_dim")


def _install(module: ModuleType, swaps: Swaps, dispatcher: Dispatcher) -> None:
    from torch.compiler import is_compiling

    from rocm_boost.calls.context import traced_as_constant
    from rocm_boost.calls.rope.eager import eager_route

    @traced_as_constant
    def decline_traced() -> None:
        dispatcher.decline_all("compiled code is left to the compiler")

    def routed(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
        route = eager_route(stock, dispatcher)

        @functools.wraps(stock)
        def apply_rotary_emb(x: Tensor, freqs_cis: Any, *args: Any, **kwargs: Any) -> Tensor:
            output = decline_traced() if is_compiling() else route(x, freqs_cis, args, kwargs)
            return stock(x, freqs_cis, *args, **kwargs) if output is None else output

        return apply_rotary_emb

    names = ("apply_rotary_emb",) if module.__name__ == _SHARED else _COPIES
    name = next((name for name in names if name in vars(module)), None)
    if name is None:
        raise Moved(f"{module.__name__} has no {names[0]}")
    expect_function(module, vars(module)[name], ("x", "freqs_cis"), _OPTIONS)
    swaps.attribute(module, name, routed, by_name=True)


ROPE = Site(
    "diffusers.rope",
    RopeSpec,
    (_SHARED,),
    r"use_real_unbind_dim: int",  # Only these functions declare it.
    _install,
    further_modules=r"diffusers\.models\.transformers\.\w+",
)
