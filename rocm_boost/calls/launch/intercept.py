"""From a Triton launch to the dispatcher.

`kernel[grid](...)` bypasses function wrappers, and launchers are imported by name. So the
module's kernel global is replaced by a proxy that sees each launch.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable
from types import ModuleType
from typing import Any

from rocm_boost.calls.launch.call import KernelArguments, Launch, start, tritons_getitem
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.patching.swaps import Moved, Swaps, find
from rocm_boost.tuning.conditions import is_replayed


def intercept(
    module: ModuleType, name: str, arguments: KernelArguments, swaps: Swaps, dispatcher: Dispatcher
) -> None:
    names = argument_names(module, name)
    wanted = {arguments.output, *arguments.inputs, *arguments.shaped, *arguments.strides}
    if missing := sorted(wanted.union(arguments.constants, arguments.needs) - set(names)):
        raise Moved(f"{name} no longer takes {', '.join(missing)}")
    swaps.attribute(module, name, functools.partial(_proxy, arguments, names, dispatcher))


def argument_names(module: ModuleType, name: str) -> list[str]:
    kernel = find(module, name)
    # An autotuner picks its own tiles, and without Triton a kernel is a plain function.
    if not hasattr(kernel, "arg_names") or hasattr(kernel, "configs"):
        raise Moved(f"{name} is not a plain Triton kernel")
    return list(kernel.arg_names)


def _proxy(
    arguments: KernelArguments, names: list[str], dispatcher: Dispatcher, kernel: Any
) -> Any:
    from torch.compiler import is_compiling

    from rocm_boost.patching.proxy import Proxy

    positions = {name: index for index, name in enumerate(names)}
    optional = (name for name in arguments.optional if name in positions)
    constants = operator.itemgetter(*arguments.constants, *optional)
    shaped_by_position = operator.itemgetter(*(positions[name] for name in arguments.shaped))
    shaped_by_keyword = operator.itemgetter(*arguments.shaped)
    declined, plan_for, outline_of = dispatcher.declined, dispatcher.plan_for, arguments.outline
    getitem = tritons_getitem(kernel)

    def launch(grid: Any, outline: Hashable, /, *args: Any, **kwargs: Any) -> Any:
        try:
            try:
                values = constants(kwargs)
                first, second, last = (
                    shaped_by_position(args) if args else shaped_by_keyword(kwargs)
                )
            except LookupError:  # Passed in another way, or left to a default.
                args, kwargs = (), dict(zip(names, args, strict=False)) | kwargs
                values = constants(dict.fromkeys(names) | kwargs)
                first, second, last = shaped_by_keyword(kwargs)
            signature = (
                outline or (first.shape, last.shape, first.get_device()),
                second.shape,
                first.dtype,
                second.dtype,
                last.dtype,
                values,
                kwargs.get("num_warps"),
                None if callable(grid) else grid,
            )
            is_declined = signature in declined  # As an outline, for a kernel that notes none.
        except (TypeError, AttributeError, KeyError):
            is_declined = True  # Not arguments that we know. Triton copes, or says why not.
        if not is_declined:
            call = Launch(arguments, kernel, positions, grid, args, kwargs)
            if plan := plan_for(call, (signature, is_replayed()), outline or signature):
                return plan(call)
        if type(kernel).__getitem__ is getitem:  # What `start` would do, less one call.
            return kernel.run(*args, **kwargs, grid=grid, warmup=False)
        return start(kernel, grid, args, kwargs)

    class RoutedKernel(Proxy):
        def __getitem__(self, grid: Any) -> Any:
            outline = None
            if is_compiling() or (outline_of and (outline := outline_of()) is None):
                return kernel[grid]
            return functools.partial(launch, grid, outline)

    return RoutedKernel(kernel)
