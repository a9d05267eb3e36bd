"""What vLLM must be told, or tell us, for its workers to behave like its main process."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from rocm_boost import _hook, settings
from rocm_boost.patching.router import Router
from rocm_boost.patching.swaps import Swaps
from rocm_boost.tuning import conditions


def _variables() -> dict[str, str]:
    """Our variables, less those that the user has told vLLM not to pass on."""
    withheld = getattr(sys.modules.get("vllm.ray.ray_env"), "RAY_NON_CARRY_OVER_ENV_VARS", ())
    return {k: v for k, v in settings.ours(os.environ).items() if k not in withheld}


def at_copied_variables(module: ModuleType, swaps: Swaps, router: Router) -> None:
    """vLLM copies only the variables on its list to Ray actors."""

    def factory(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def get_env_vars_to_copy(*args: Any, **kwargs: Any) -> Any:
            names = stock(*args, **kwargs)
            return names | set(_variables()) if isinstance(names, set) else names

        return get_env_vars_to_copy

    swaps.attribute(module, "get_env_vars_to_copy", factory, by_name=True)


def at_runtime_env(module: ModuleType, swaps: Swaps, router: Router) -> None:
    """The V2 executor can hand variables to an actor before it imports anything."""

    def factory(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def build_runtime_env(*args: Any, **kwargs: Any) -> Any:
            runtime_env = stock(*args, **kwargs)
            if isinstance(runtime_env, dict):
                for name, value in _variables().items():
                    runtime_env.setdefault("env_vars", {}).setdefault(name, value)
            return runtime_env

        return build_runtime_env

    swaps.attribute(module, "RayExecutorV2._build_runtime_env", factory)


def at_arriving_variables(module: ModuleType, swaps: Swaps, router: Router) -> None:
    """A Ray worker is sent its variables only after it has imported torch and vLLM."""

    def factory(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def update_environment_variables(*args: Any, **kwargs: Any) -> Any:
            result = stock(*args, **kwargs)
            _hook.refresh()
            return result

        return update_environment_variables

    swaps.attribute(module, "update_environment_variables", factory, by_name=True)


def at_memory_profiling(module: ModuleType, swaps: Swaps, router: Router) -> None:
    """A trial's scratch memory would count against the KV cache for the server's whole life."""

    def factory(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        @contextlib.contextmanager
        def memory_profiling(*args: Any, **kwargs: Any) -> Iterator[Any]:
            with conditions.paused("vLLM is profiling memory"), stock(*args, **kwargs) as result:
                yield result

        return memory_profiling

    swaps.attribute(module, "memory_profiling", factory, by_name=True)
