"""Calls through the real hosts on seeded random inputs, each with a float64 reference.

A module is named after its host, as `vllm` or `vllm_moe`, and each public function in it builds one
job. Importing this package imports neither torch nor a host.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rocm_boost.hosts import HOSTS
from rocm_boost.state import process

if TYPE_CHECKING:
    from torch import Tensor

DTYPES = ("bfloat16", "float16", "float32")


class HostMissing(Exception):
    """The host, or the part of it that a workload calls, cannot be imported or run here."""


@dataclass(frozen=True)
class Job:
    run: Callable[[], Tensor]
    """Only the host's call. It may return the same buffer each time: clone a result to keep it."""

    reference: Callable[[], Tensor]
    """The right answer in float64, from neither SDPA nor any kernel of the host's."""


def host_of(name: str) -> str:
    """The host that the workload `name` calls, if it is one of this package's."""
    return name.partition(":")[0].partition("_")[0]


def build(name: str, device: str, dtype: str, **shape: Any) -> Job:
    """Build the job `name`, such as "vllm:unified". Equal arguments give equal inputs.

    "package.module:function" names a builder elsewhere, which is called like those here.
    """
    module, _, function = name.partition(":")
    if dtype not in DTYPES:
        raise ValueError(f"unknown dtype {dtype!r}: choose from {', '.join(DTYPES)}")
    is_here = "." not in module and host_of(name) in (host.name for host in HOSTS)
    if not is_here and "." not in module:
        raise ValueError(f"unknown workload {name!r}")
    torch = require("torch")
    builders = importlib.import_module(f"{__name__}.{module}" if is_here else module)
    if function not in (builders.__all__ if is_here else dir(builders)):
        raise ValueError(f"unknown workload {name!r}: {builders.__name__} does not export it")
    from rocm_boost.bench.workloads.inputs import Inputs

    job = getattr(builders, function)(Inputs(device, getattr(torch, dtype)), **shape)
    return Job(torch.no_grad()(job.run), torch.no_grad()(job.reference))


def require(module_name: str, *names: str) -> Any:
    """Import a host's module that must define `names`, or raise HostMissing.

    Builders keep the module and not its functions, so that each run meets the current patches.
    """
    if module_name in process.failed_imports:
        raise HostMissing(process.failed_imports[module_name])
    try:
        module = importlib.import_module(module_name)
    except Exception as error:  # A broken host raises far more than ImportError.
        host = module_name.partition(".")[0]
        if isinstance(error, ModuleNotFoundError) and error.name == host:
            raise HostMissing(f"{host} is not installed") from error
        process.failed_imports[module_name] = f"{module_name} cannot be imported: {error}"
        raise HostMissing(process.failed_imports[module_name]) from error
    for name in names:
        if not hasattr(module, name):
            raise HostMissing(f"this release of {module_name} has no {name}")
    return module
