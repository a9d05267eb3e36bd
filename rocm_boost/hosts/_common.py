"""Sites and advice that several hosts share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from types import ModuleType

from rocm_boost import installed
from rocm_boost.calls.sdpa.spec import SdpaSpec
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.dispatch.site import Site, no_objection
from rocm_boost.patching.swaps import Swaps
from rocm_boost.verdicts import Advice

# Hundreds of modules are searched for it, and only plain text is found quickly.
_CALLS_SDPA = r"scaled_dot_product_attention\("


def sdpa_site(
    name: str,
    module: str,
    *,
    further_modules: str = "",
    bypassed: Callable[[str], str | None] = no_objection,
    eager_only: bool = False,
) -> Site:
    """For modules that call SDPA through a global `F`, `nn` or `torch`, or import it by name.

    `torch.sdpa` sees their eager calls anyway. This site adds compiled, traced and exported code.
    """
    install = functools.partial(_give_a_view_of_torch, eager_only=eager_only)
    return Site(
        name,
        SdpaSpec,
        (module,),
        _CALLS_SDPA,
        install,
        further_modules=further_modules,
        bypassed=bypassed,
    )


def _give_a_view_of_torch(
    module: ModuleType, swaps: Swaps, dispatcher: Dispatcher, *, eager_only: bool
) -> None:
    from rocm_boost.calls.sdpa import views

    views.route_module(module, swaps, dispatcher, eager_only=eager_only)


def wrong_aiter(archs: set[str]) -> Iterator[Advice]:
    """For a host that imports aiter wherever it finds one."""
    if archs and installed.folder("aiter") and not installed.has_aiter():
        yield Advice(
            "wrong-aiter",
            "The installed `aiter` is PyPI's unrelated asyncio library, not AMD's.",
            "Run `pip uninstall aiter`. AMD's package is amd-aiter.",
        )
