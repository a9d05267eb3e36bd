"""Sites that several hosts share."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from rocm_boost.calls.sdpa.spec import SdpaSpec
from rocm_boost.dispatch import load_time
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.dispatch.site import Site, no_objection
from rocm_boost.patches import graph_warm_up
from rocm_boost.patching.swaps import Factory, Swaps
from rocm_boost.state import process
from rocm_boost.tuning import conditions

# Hundreds of modules are searched for it, and only plain text is found quickly.
_CALLS_SDPA = r"scaled_dot_product_attention\("

UNTIL_CAPTURE = "the server is measuring the memory of its warm-up"
"""The reason for a pause in trials that ends as the server starts to capture its graphs."""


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


def capture_site(name: str, module: str) -> Site:
    """For a server whose `GroupCoordinator.graph_capture` surrounds a warm-up and its capture."""

    @contextlib.contextmanager
    def warming_up() -> Iterator[None]:
        for each in process.dispatchers.values():
            each.forget_plans()  # A call that is too small for a trial may not be so in a graph.
        conditions.resume(UNTIL_CAPTURE)
        with conditions.warm_up_for_graph():
            yield

    def install(found: ModuleType, swaps: Swaps, dispatcher: Dispatcher) -> None:
        swaps.attribute(
            found, "GroupCoordinator.graph_capture", also_inside(warming_up, dispatcher)
        )

    return Site(name, graph_warm_up.PATCH, (module,), r"def graph_capture\(", install)


def also_inside(
    ours: Callable[[], contextlib.AbstractContextManager[object]], dispatcher: Dispatcher
) -> Factory:
    """Wraps a host's context manager, so that its body also runs inside ours."""

    def wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        @contextlib.contextmanager
        def both(*args: Any, **kwargs: Any) -> Iterator[Any]:
            with while_active(ours, dispatcher), stock(*args, **kwargs) as value:
                yield value

        return both

    return wrap


def while_active(
    ours: Callable[[], contextlib.AbstractContextManager[object]], dispatcher: Dispatcher
) -> contextlib.AbstractContextManager[object]:
    if not dispatcher.is_active:
        return contextlib.nullcontext()
    load_time.count_use(dispatcher)
    return ours()
