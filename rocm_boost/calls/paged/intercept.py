"""From a host's paged attention function to the dispatcher."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from types import ModuleType
from typing import Any

from torch.compiler import is_compiling

from rocm_boost.calls.launch.specs import BATCH_INVARIANT
from rocm_boost.calls.paged.arguments import Arguments, Names, Options
from rocm_boost.calls.paged.call import HostFunction, PagedCall
from rocm_boost.calls.paged.spec import USUAL_PREFILLS
from rocm_boost.dispatch.dispatcher import Dispatcher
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
    vast_keys: float = math.inf,
) -> None:
    """A call stays stock unless each argument outside `names` and `understood` is as `expected`.

    Where that lists none, it must be the default. So an argument that a later release adds keeps
    only the calls that use it from us.
    """
    function = find(module, name)
    parameters = inspect.signature(function).parameters
    expect_function(module, function, (), parameters)
    if missing := [each for each in names if each and each not in parameters]:
        raise Moved(f"{name} no longer takes {', '.join(missing)}")
    neutral = {
        each: expected.get(each, parameter.default)
        for each, parameter in parameters.items()
        if each not in names and each not in understood
    }
    if unknown := [each for each, value in neutral.items() if value is inspect.Parameter.empty]:
        raise Moved(f"{name} now needs {', '.join(unknown)}")

    def wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
        host = HostFunction(stock, names, read_options, vast_keys)
        return _wrapper(host, parameters, neutral, dispatcher)

    swaps.attribute(module, name, wrap, by_name=True, layer="paged")


def _wrapper(
    host: HostFunction,
    parameters: Mapping[str, inspect.Parameter],
    neutral: Mapping[str, object],
    dispatcher: Dispatcher,
) -> Callable[..., Any]:
    stock, plans, known = host.stock, dispatcher.plans, frozenset(parameters)
    required = {name for name, each in parameters.items() if each.default is each.empty}

    @functools.wraps(stock)
    def attend(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return stock(*args, **kwargs)
        given = dict(zip(parameters, args, strict=False), **kwargs) if args else kwargs
        try:
            is_mode_on = dispatcher.is_batch_invariant()
            obstacle = BATCH_INVARIANT if is_mode_on else _first_unusual(given, neutral)
            call = PagedCall(host, given, host.read_options(given), obstacle)
            signature = (call.signature(), conditions.is_replayed())
            is_new = signature not in plans
            has_repeats = len(given) != len(args) + len(kwargs)
            is_well_formed = required <= given.keys() <= known and not has_repeats
        except (AttributeError, LookupError, TypeError):
            is_well_formed = False
        if not is_well_formed:  # The host copes, or says what is wrong.
            return stock(*args, **kwargs)
        plan = dispatcher.plan_for(call, signature)
        result = plan(call) if plan else stock(*args, **kwargs)
        if is_new and process.thread.is_warming_up and not conditions.bad_moment():
            _prepare_prefill(call, dispatcher)
        return result

    return attend


def _first_unusual(given: Arguments, neutral: Mapping[str, object]) -> str | None:
    for name, usual in neutral.items():
        value = given.get(name, usual)
        if value is not usual and not (type(value) in _PLAIN_VALUES and value == usual):
            return f"it does not serve this value of `{name}`"
    return None


def _prepare_prefill(call: PagedCall, dispatcher: Dispatcher) -> None:
    """Prefill runs outside the graphs, so without this the first prompt would wait for a trial."""
    with conditions.warm_up_for_graph(is_on=False):
        for sizes in USUAL_PREFILLS:
            dispatcher.rehearse(dataclasses.replace(call, stands_for=sizes))
