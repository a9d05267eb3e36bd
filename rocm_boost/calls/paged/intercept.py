"""From a host's paged attention function to the dispatcher."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from rocm_boost.calls.paged.arguments import Arguments, Names, Options
from rocm_boost.calls.paged.call import HostFunction, PagedCall
from rocm_boost.calls.paged.spec import ONE_SEQUENCE, STEPS_OUTSIDE_GRAPHS
from rocm_boost.calls.reasons import BATCH_INVARIANT
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.dispatch.site import no_objection
from rocm_boost.hardware import devices
from rocm_boost.patching.swaps import Moved, Swaps, expect_function, find
from rocm_boost.state import process
from rocm_boost.tuning import conditions

_PLAIN_VALUES = (int, float, str)


def intercept(
    module: ModuleType,
    name: str,
    swaps: Swaps,
    dispatcher: Dispatcher,
    *,
    names: Names,
    read_options: Callable[[Arguments], Options],
    understood: Collection[str],
    expected: Mapping[str, object],
    guard: Callable[[Arguments], str | None] = no_objection,
    fast_kernel_keys: float = math.inf,
) -> None:
    """Route the module's function `name`.

    Arguments in `names` and `understood` may have any value. Every other must have its value in
    `expected`, or else its default, or the call stays stock. So when a later release adds an
    argument, only the calls that use it stay stock. `guard` gives any further reason to decline.
    """
    function = find(module, name)
    parameters = inspect.signature(function).parameters
    expect_function(module, function, (), parameters)
    if missing := [each for each in names if each and each not in parameters]:
        raise Moved(f"{name} no longer takes {', '.join(missing)}")
    supported = {
        each: expected.get(each, parameter.default)
        for each, parameter in parameters.items()
        if each not in names and each not in understood
    }
    if unknown := [each for each, value in supported.items() if value is inspect.Parameter.empty]:
        raise Moved(f"{name} now needs {', '.join(unknown)}")

    def why_unsupported(given: Arguments) -> str | None:
        if dispatcher.is_batch_invariant():
            return BATCH_INVARIANT
        return _unsupported_argument(given, supported) or guard(given)

    def wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
        host = HostFunction(stock, names, read_options, fast_kernel_keys)
        return _wrapper(host, parameters, why_unsupported, dispatcher)

    swaps.attribute(module, name, wrap, by_name=True, layer="paged")


def _wrapper(
    host: HostFunction,
    parameters: Mapping[str, inspect.Parameter],
    why_unsupported: Callable[[Arguments], str | None],
    dispatcher: Dispatcher,
) -> Callable[..., Any]:
    stock, plans, known = host.stock, dispatcher.plans, frozenset(parameters)
    query, declined = host.names.query, dispatcher.declined
    required = {name for name, each in parameters.items() if each.default is each.empty}

    @functools.wraps(stock)
    def attend(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return stock(*args, **kwargs)
        given = dict(zip(parameters, args, strict=False), **kwargs) if args else kwargs
        if getattr(given.get(query), "device", None) in declined:
            return stock(*args, **kwargs)
        try:
            call = PagedCall(host, given, host.read_options(given), why_unsupported(given))
            signature = (call.signature(), conditions.is_replayed())
            is_new = signature not in plans
            is_long_context = given[host.names.max_keys] > host.fast_kernel_keys
            has_repeats = len(given) != len(args) + len(kwargs)
            is_well_formed = required <= given.keys() <= known and not has_repeats
        except (AttributeError, LookupError, TypeError):
            is_well_formed = False
        if not is_well_formed:  # The host copes, or says what is wrong.
            return stock(*args, **kwargs)
        if is_new and process.thread.is_warming_up and not conditions.bad_moment():
            _settle_ahead(call, dispatcher)
        plan = dispatcher.plan_for(call, signature)
        # A patch that has lost to the host's fast kernel may still beat its slower one.
        if is_long_context and not plan:
            call.is_long_context = True
            plan = dispatcher.plan_for(call, (call.signature(), signature[1]))
        if is_new and not plan:
            _decline_card_if_idle(given[query], dispatcher)
        return plan(call) if plan else stock(*args, **kwargs)

    return attend


def _unsupported_argument(given: Arguments, supported: Mapping[str, object]) -> str | None:
    for name, wanted in supported.items():
        value = given.get(name, wanted)
        if value is not wanted and not (type(value) in _PLAIN_VALUES and value == wanted):
            return f"it does not serve this value of `{name}`"
    return None


def _decline_card_if_idle(query: Tensor, dispatcher: Dispatcher) -> None:
    """Where no patch can apply, as on an Instinct, later calls skip the cost of a signature."""
    if not dispatcher.safely(lambda: dispatcher.could_apply_on(devices.get(query.get_device()))):
        dispatcher.decline(query.device)


def _settle_ahead(call: PagedCall, dispatcher: Dispatcher) -> None:
    # One sequence gains the most, and a server captures it last, when time may have run out.
    dispatcher.settle(dataclasses.replace(call, decided_at=ONE_SEQUENCE))
    # A warm-up makes no such calls, so the first requests would wait for their trials.
    with conditions.warm_up_for_graph(is_on=False):
        for sizes in STEPS_OUTSIDE_GRAPHS:
            dispatcher.rehearse(dataclasses.replace(call, decided_at=sizes))
