"""The hosts' Triton kernels, and a way to watch what reaches Triton itself."""

import contextlib
import importlib
from importlib import metadata
from unittest import mock

from packaging.version import Version

from rocm_boost import runtime
from rocm_boost.bench import workloads
from rocm_boost.hardware import devices
from rocm_boost.hosts import sglang
from rocm_boost.hosts.vllm import kernels
from rocm_boost.report import states
from tests.rig.boost import BY_NAME

ENCODER, TEXT = "vllm:encoder_prefill", "vllm:text_prefill"
UNIFIED, W4A16, VISION = "vllm:unified", "vllm:w4a16", "sglang:vision_prefill"
SITES = {
    ENCODER: kernels.ENCODER_PREFILL,
    TEXT: kernels.TEXT_PREFILL,
    UNIFIED: kernels.UNIFIED,
    W4A16: kernels.W4A16,
    VISION: sglang.VISION_PREFILL,
}
_KERNELS = (
    "_fwd_kernel",
    "kernel_unified_attention",
    "kernel_unified_attention_2d",
    "_triton_w4a16_skinny_fmt_kernel",
)
TOLERANCE = {"bfloat16": 2e-2, "float16": 3e-3, "float32": 3e-3}


def since(host, version):
    return Version(metadata.version(host)) >= Version(version)


def module(workload):
    names = SITES[workload].modules
    older = workload == VISION and not since("sglang", "0.5.13")
    return importlib.import_module(names[-1 if older else 0])


def kernel(workload):
    host = module(workload)
    return next(getattr(host, name) for name in _KERNELS if hasattr(host, name))


@contextlib.contextmanager
def watching(workload, *, execute=True):
    """Yield a list of the launches that Triton gets, each as its arguments by name, and `grid`.

    Without `execute`, nothing runs, so that a full-sized launch costs no time.
    """
    target = kernel(workload)
    run, seen = target.run, []

    def record(*args, grid, warmup, **kwargs):
        launch = dict(zip(target.arg_names, args, strict=False)) | kwargs
        seen.append(launch | {"grid": grid(launch) if callable(grid) else grid})
        return run(*args, grid=grid, warmup=warmup, **kwargs) if execute else None

    with mock.patch.object(target, "run", record):
        yield seen


def build(workload, device="cpu", dtype="bfloat16", **shape):
    """Call it before `boosted`: on a torch without ROCm, the hook lets later imports be."""
    return workloads.build(workload, device, dtype, **shape)


def dry_run(workload, call):
    """The launch that `call` makes, less its tensors."""
    with watching(workload, execute=False) as seen:
        call()
    (launch,) = seen
    return {name: value for name, value in launch.items() if not hasattr(value, "data_ptr")}


def changes(workload, call):
    """How the launch that `call` makes now differs from the stock one."""
    patched = dry_run(workload, call)
    with runtime.using(runtime.STOPPED):
        stock = dry_run(workload, call)
    assert stock.keys() <= patched.keys()
    return {name: new for name, new in patched.items() if name not in stock or stock[name] != new}


def arguments(workload, job):
    """The (args, kwargs) that `job` passes to the host's launcher."""
    with mock.patch.object(module(workload), launcher_name(workload)) as launcher:
        job.run()
    return launcher.call_args


def launcher_name(workload):
    names = {UNIFIED: "unified_attention", W4A16: "triton_w4a16_skinny_fmt_gemm"}
    return names.get(workload, "context_attention_fwd")


def varied(workload, job, returning=None, **others):
    """`job`'s call of the launcher with other keyword arguments. It can return one of them."""
    args, kwargs = arguments(workload, job)

    def call():
        getattr(module(workload), launcher_name(workload))(*args, **kwargs | others)
        return kwargs.get(returning)

    return call


def assert_close(actual, expected):
    tolerance = TOLERANCE[str(actual.dtype).removeprefix("torch.")]
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() < tolerance * expected.abs().max()


def site_state(patch, workload):
    sites = states.describe(BY_NAME[patch], [devices.get(devices.CPU)])["sites"]
    return next(site["state"] for site in sites if site["name"] == SITES[workload].name)


def assignments(patch, values):
    return ",".join(f"{patch}.{name}={value}" for name, value in values.items())
