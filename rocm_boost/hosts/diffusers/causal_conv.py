"""Diffusers' causal convolutions that pad with zeros, taken before they make the padded copy."""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rocm_boost.calls.conv.spec import Conv3dSpec
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.dispatch.site import Site
from rocm_boost.ops.conv_geometry import Geometry
from rocm_boost.patching.swaps import Moved, Swaps, expect_function, find

Forward = Callable[..., Any]


def _wan_layer(dispatcher: Dispatcher, stock: Forward) -> Forward:
    """It pads in front with what its last call left, and with zeros where that is too little."""
    from rocm_boost.calls.conv import layers

    route = layers.route_at(dispatcher)

    @functools.wraps(stock)
    def forward(self: Any, x: Any, cache_x: Any = None) -> Any:
        left, right, top, bottom, front, back = self._padding
        cached = cache_x if front > 0 else None
        if (left, top, back) == (right, bottom, 0) and layers.is_plain(self, x, cached):
            if cached is not None:
                cached, front = cached.to(x.device), front - cached.size(2)
            geometry = Geometry(self.stride, (0, top, left), self.dilation, front)
            if front >= 0:
                return route(self, x, geometry, lambda: stock(self, x, cache_x), cached=cached)
        return stock(self, x, cache_x)

    return forward


def _minimax_layer(dispatcher: Dispatcher, stock: Forward) -> Forward:
    """It pads rows and columns in a mode of its own, and in front with zeros."""
    from rocm_boost.calls.conv import layers
    from rocm_boost.calls.conv.call import Border

    route = layers.route_at(dispatcher)

    @functools.wraps(stock)
    def forward(self: Any, hidden_states: Any) -> Any:
        x, front = hidden_states, self.temporal_padding
        if front <= 0 or not layers.is_plain(self, x, None):
            return stock(self, x)
        border = Border(max(self.spatial_padding, 0), self.spatial_padding_mode)
        geometry = Geometry(self.stride, (0, 0, 0), self.dilation, front)
        return route(self, x, geometry, lambda: stock(self, x), border=border)

    return forward


# We make these methods' steps ourselves, so each is known by a digest of its statements.
_KNOWN = {
    "725326da970608ba": (_wan_layer, ("self", "x", "cache_x")),
    "9dd8d425455d5e29": (_minimax_layer, ("self", "hidden_states")),
}


def _digest(method: Any) -> str:
    try:
        function: Any = ast.parse(textwrap.dedent(inspect.getsource(method))).body[0]
    except (OSError, TypeError, SyntaxError):
        return ""
    steps = function.body[1:] if ast.get_docstring(function) else function.body
    return hashlib.sha256("\n".join(map(ast.unparse, steps)).encode()).hexdigest()[:16]


def _install(module: ModuleType, swaps: Swaps, dispatcher: Dispatcher) -> None:
    paths = [f"{name}.forward" for name in vars(module) if name.endswith("CausalConv3d")]
    if not paths:
        raise Moved(f"{module.__name__} has no causal convolution")
    for path in paths:
        method = find(module, path)
        if (known := _KNOWN.get(_digest(method))) is None:
            raise Moved(f"{path} is not the code that we know")
        wrap, arguments = known
        expect_function(module, method, arguments)
        swaps.attribute(module, path, functools.partial(wrap, dispatcher))


_AUTOENCODERS = "diffusers.models.autoencoders.autoencoder_kl_"

CAUSAL_CONV = Site(
    "diffusers.causal-conv",
    Conv3dSpec,
    (f"{_AUTOENCODERS}wan",),
    r"CausalConv3d\(nn\.Conv3d\)",
    _install,
    further_modules=rf"{_AUTOENCODERS}(qwenimage|minimax_h3|minimax_h3_image|p_h3_image)",
)
