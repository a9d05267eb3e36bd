"""Load-time changes that make vLLM's workers behave like its main process."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rocm_boost import import_hook, settings
from rocm_boost.dispatch import load_time
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.dispatch.site import Site
from rocm_boost.hosts._common import UNTIL_CAPTURE, also_inside, capture_site, while_active
from rocm_boost.patches import trial_pause, worker_settings
from rocm_boost.patching.swaps import Factory, Swaps
from rocm_boost.tuning import conditions


def _variables() -> dict[str, str]:
    """Our variables, less those that the user has told vLLM not to pass on."""
    withheld = getattr(sys.modules.get("vllm.ray.ray_env"), "RAY_NON_CARRY_OVER_ENV_VARS", ())
    ours = settings.ours(os.environ)
    if run := os.environ.get(settings.RUN_VARIABLE):
        ours[settings.RUN_VARIABLE] = run
    return {name: value for name, value in ours.items() if name not in withheld}


def _followed_by(step: Callable[[Any], Any], dispatcher: Dispatcher) -> Factory:
    """Wraps a function so that `step` gets its result, and gives the one to return."""

    def wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = stock(*args, **kwargs)
            if not dispatcher.is_active:
                return result
            load_time.count_use(dispatcher)
            return step(result)

        return wrapper

    return wrap


def _add_to_copied_variables(module: ModuleType, swaps: Swaps, dispatcher: Dispatcher) -> None:
    """vLLM copies only the variables on its list to Ray actors."""

    def add(names: Any) -> Any:
        return names | set(_variables()) if isinstance(names, set) else names

    swaps.attribute(module, "get_env_vars_to_copy", _followed_by(add, dispatcher), by_name=True)


def _add_to_runtime_env(module: ModuleType, swaps: Swaps, dispatcher: Dispatcher) -> None:
    """The V2 executor can hand variables to an actor before it imports anything."""

    def add(runtime_env: Any) -> Any:
        if isinstance(runtime_env, dict):
            for name, value in _variables().items():
                runtime_env.setdefault("env_vars", {}).setdefault(name, value)
        return runtime_env

    swaps.attribute(module, "RayExecutorV2._build_runtime_env", _followed_by(add, dispatcher))


def _read_arriving_variables(module: ModuleType, swaps: Swaps, dispatcher: Dispatcher) -> None:
    """A Ray worker is sent its variables only after it has imported torch and vLLM."""

    def read(result: Any) -> Any:
        if finder := import_hook.finder():
            finder.refresh()
        return result

    wrap = _followed_by(read, dispatcher)
    swaps.attribute(module, "update_environment_variables", wrap, by_name=True)


_paused = functools.partial(conditions.paused, "vLLM is profiling memory")


def _pause_while_profiling(module: ModuleType, swaps: Swaps, dispatcher: Dispatcher) -> None:
    swaps.attribute(module, "memory_profiling", also_inside(_paused, dispatcher), by_name=True)


def _pause_while_sizing_the_cache(module: ModuleType, swaps: Swaps, dispatcher: Dispatcher) -> None:
    """After profiling, later releases capture throwaway graphs to measure their memory."""

    def wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def determine_available_memory(*args: Any, **kwargs: Any) -> Any:
            with while_active(_paused, dispatcher):
                return stock(*args, **kwargs)

        return determine_available_memory

    swaps.attribute(module, "Worker.determine_available_memory", wrap)


def _pause_while_warming_up(module: ModuleType, swaps: Swaps, dispatcher: Dispatcher) -> None:
    """An extensible cache is sized by the peak memory of the warm-up's steps before the capture."""

    def wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def compile_or_warm_up_model(worker: Any, *args: Any, **kwargs: Any) -> Any:
            if not getattr(worker.cache_config, "enable_extensible_kv_cache", False):
                return stock(worker, *args, **kwargs)
            with while_active(functools.partial(conditions.paused, UNTIL_CAPTURE), dispatcher):
                return stock(worker, *args, **kwargs)

        return compile_or_warm_up_model

    swaps.attribute(module, "Worker.compile_or_warm_up_model", wrap)


SITES = (
    Site(
        "vllm.ray-variables",
        worker_settings.PATCH,
        ("vllm.ray.ray_env",),
        r"def get_env_vars_to_copy\(",
        _add_to_copied_variables,
    ),
    Site(
        "vllm.ray-runtime",
        worker_settings.PATCH,
        ("vllm.v1.executor.ray_executor_v2",),
        r"def _build_runtime_env\(",
        _add_to_runtime_env,
    ),
    Site(
        "vllm.worker-variables",
        worker_settings.PATCH,
        ("vllm.utils.system_utils",),
        r"def update_environment_variables\(",
        _read_arriving_variables,
    ),
    Site(
        "vllm.memory-profiling",
        trial_pause.PATCH,
        ("vllm.utils.mem_utils",),
        r"def memory_profiling\(",
        _pause_while_profiling,
    ),
    Site(
        "vllm.cache-sizing",
        trial_pause.PATCH,
        ("vllm.v1.worker.gpu_worker",),
        r"def determine_available_memory\(",
        _pause_while_sizing_the_cache,
    ),
    Site(
        "vllm.warm-up-sizing",
        trial_pause.PATCH,
        ("vllm.v1.worker.gpu_worker",),
        r"def compile_or_warm_up_model\(",
        _pause_while_warming_up,
    ),
    capture_site("vllm.graph-capture", "vllm.distributed.parallel_state"),
)
