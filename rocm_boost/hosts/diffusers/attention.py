"""Where Diffusers calls SDPA."""

from __future__ import annotations

import functools
from types import ModuleType

from rocm_boost.calls.sdpa.spec import SdpaSpec
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.dispatch.site import Site
from rocm_boost.hosts._common import sdpa_site
from rocm_boost.patching.swaps import Moved, Swaps, expect_function, find

_BACKEND_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")
_LATER_ARGUMENTS = ("enable_gqa", "return_lse", "_parallel_config")
_PARALLEL_STEPS = ("_native_attention_forward_op", "_native_attention_backward_op")


def _route_native_backend(module: ModuleType, swaps: Swaps, dispatcher: Dispatcher) -> None:
    """Only that backend sees our view of torch: the module's others are the user's own choice."""
    from rocm_boost.calls.sdpa.views import routed_copy

    backends = find(module, "_AttentionBackendRegistry._backends")
    native = find(module, "AttentionBackendName.NATIVE")
    if native not in backends:
        raise Moved("Diffusers has no native attention backend")
    expect_function(module, backends[native], _BACKEND_ARGUMENTS, _LATER_ARGUMENTS)
    # Calls go through the registry, so replacing the function's name would catch none.
    swaps.item(backends, native, functools.partial(routed_copy, dispatcher, None))
    for name in _PARALLEL_STEPS:
        if name in vars(module):
            copy = functools.partial(routed_copy, dispatcher, "context parallelism")
            swaps.attribute(module, name, copy)


DISPATCH = Site(
    "diffusers.dispatch",
    SdpaSpec,
    ("diffusers.models.attention_dispatch",),
    r"def _native_attention\(",
    _route_native_backend,
)
DIRECT = sdpa_site(
    "diffusers.direct",
    "diffusers.models.attention_processor",
    further_modules=r"diffusers\.(models|pipelines)\.(?!attention_dispatch$).+",
)
