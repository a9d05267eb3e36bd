"""torch itself, for programs that use no other host, such as ComfyUI."""

from __future__ import annotations

from types import ModuleType

from rocm_boost.calls.conv.spec import Conv3dSpec
from rocm_boost.calls.sdpa.spec import SdpaSpec
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.dispatch.site import Host, Site
from rocm_boost.patching.swaps import Moved, Swaps


def _expect_kernels_from_python(module: ModuleType) -> None:
    if not hasattr(getattr(module, "_C", None), "_dispatch_library"):
        raise Moved("this torch takes no kernels from Python")


def _register_conv3d_kernel(module: ModuleType, swaps: Swaps, dispatcher: Dispatcher) -> None:
    _expect_kernels_from_python(module)
    from rocm_boost.calls.conv import torch_kernel

    torch_kernel.install(swaps, dispatcher)


def _register_sdpa_kernel(module: ModuleType, swaps: Swaps, dispatcher: Dispatcher) -> None:
    _expect_kernels_from_python(module)
    from rocm_boost.calls.sdpa import torch_kernel

    swaps.add(torch_kernel.registration(dispatcher))


SDPA = Site("torch.sdpa", SdpaSpec, ("torch",), "", _register_sdpa_kernel, catch_all=True)
CONV3D = Site("torch.conv3d", Conv3dSpec, ("torch",), "", _register_conv3d_kernel, catch_all=True)

HOST = Host("torch", "torch", None, (SDPA, CONV3D))
