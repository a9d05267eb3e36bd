"""The table of known faults. `docs/advice.md` lists it, and says how to add a row."""

from __future__ import annotations

from rocm_boost.hardware.architectures import DISPLAY_ONLY, FAMILIES, is_rdna, members
from rocm_boost.hosts.sglang.variables import USE_AITER
from rocm_boost.patches import aotriton
from rocm_boost.report.advice import conditions
from rocm_boost.report.advice.fault import (
    AOTRITON,
    KERNEL,
    ROCM,
    UBUNTU_KERNEL,
    Fault,
    Setting,
    Versions,
)
from rocm_boost.report.advice.system import LINUX, WINDOWS
from rocm_boost.verdicts import TIP

_ALLOCATOR = ("PYTORCH_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_RADEONS = frozenset(filter(is_rdna, FAMILIES)) - DISPLAY_ONLY


def _cards(*archs: str) -> frozenset[str]:
    return frozenset(archs)


# The page keeps this order, so the worst come first.
FAULTS = (
    # Wrong output.
    Fault(
        "expandable-segments",
        cards=_cards("gfx1201"),
        setting=Setting(_ALLOCATOR, conditions.expands_segments),
        cause="expandable_segments:True silently gives NaN or zeroed memory on {card}.",
        remedy="Remove it from {variable}.",
        source="https://github.com/pytorch/pytorch/issues/195202",
    ),
    Fault(
        "expandable-split",
        cards=_cards("gfx1100"),
        systems=(LINUX,),
        versions=Versions(ROCM, since="7.14", before="7.15"),
        setting=Setting(_ALLOCATOR, conditions.expands_and_limits_splits),
        cause="Beside max_split_size_mb, expandable_segments:True silently zeroes memory on "
        "{card} with ROCm {version}.",
        remedy="Remove it from {variable}.",
        source="https://github.com/ROCm/legacy-rocm-build/issues/6603",
    ),
    Fault(
        "aotriton-nan",
        cards=_cards("gfx1100"),
        versions=Versions(AOTRITON, since="0.11.0", before="0.11.1"),
        setting=Setting((aotriton.VARIABLE,), conditions.is_on),
        cause="With {variable} set, AOTriton {version} gives NaN on {card}.",
        remedy="Unset it, or install a newer torch.",
        source="https://github.com/ROCm/aotriton/pull/123",
    ),
    Fault(
        "fp32-gemm",
        cards=_cards("gfx1201"),
        versions=Versions(ROCM, since="7.2", before="7.3"),
        cause="On {card} with ROCm {version}, fp32 matrix products of over 524,288 rows are "
        "silently wrong.",
        remedy="Use 16 bits there, or ROCm 7.13 or later, which mends hipBLASLt's case.",
        source="https://github.com/ROCm/rocm-libraries/issues/5706",
    ),
    # Crashes and hangs.
    Fault(
        "rccl-hang",
        cards=_cards("gfx1201"),
        count=2,
        systems=(LINUX,),
        # Not by RCCL's own number: ROCm 7.1.1 calls its RCCL 2.27.7 too, and that one works.
        versions=Versions(ROCM, since="7.2", before="7.3"),
        setting=Setting(("NCCL_PROTO",), conditions.allows_ll_protocol),
        cause="With the RCCL of ROCm {version}, tensor parallelism across {card} cards hangs.",
        remedy="Set NCCL_PROTO=Simple.",
        source="https://github.com/vllm-project/vllm/issues/40980",
    ),
    Fault(
        "grouped-mm",
        cards=members("RDNA 4"),
        systems=(WINDOWS,),
        versions=Versions(ROCM, before="7.13.0a20260511"),
        packages=("transformers",),
        when=conditions.experts_use_grouped_mm,
        cause="On Windows with ROCm {version}, torch._grouped_mm kills the process on {card}, "
        "and Transformers' MoE models call it.",
        remedy="Install torch 2.11 or later, for ROCm 7.13 or later.",
        source="https://github.com/ROCm/pytorch/issues/3283",
    ),
    Fault(
        "aotriton-images",
        cards=members("RDNA 3", "RDNA 3.5", "RDNA 4") | _cards("gfx90a", "gfx942", "gfx950"),
        # Earlier releases have no kernels at all for most of these cards.
        versions=Versions(AOTRITON, since="0.10"),
        when=conditions.lacks_attention_images,
        cause="torch has no aotriton.images for {card}, so fused attention cannot run.",
        remedy="With AMD's wheels, install `torch[device-{card}]`, which adds the "
        "amd-torch-device wheel that holds them.",
        source="https://github.com/pytorch/pytorch/issues/194498",
    ),
    Fault(
        "miopen-batchnorm",
        cards=_cards("gfx1151", "gfx1200"),
        systems=(WINDOWS,),
        versions=Versions(ROCM, since="7.2"),
        when=conditions.miopen_lacks_headers,
        cause="MIOpen cannot compile BatchNorm for {card}, for lack of C++ headers.",
        remedy="Set torch.backends.cudnn.enabled = False to get torch's own kernel, or install "
        "Visual Studio's C++ build tools.",
        source="https://github.com/ROCm/legacy-rocm-build/issues/6150",
    ),
    Fault(
        "triton-msvc",
        systems=(WINDOWS,),
        packages=("triton",),
        setting=Setting(("CC",), conditions.is_unset),
        when=conditions.triton_lacks_compiler,
        cause="Triton cannot build its launcher without MSVC, so torch.compile fails and our "
        "kernels are skipped.",
        remedy="Install Visual Studio's C++ build tools, with the Windows SDK.",
        source="https://github.com/unslothai/unsloth/pull/7704",
    ),
    Fault(
        "torchao-distributed",
        packages=("diffusers", "transformers"),
        when=conditions.torchao_lacks_distributed,
        cause="torchao needs torch.distributed, which this torch lacks, so Diffusers and "
        "Transformers cannot import their models.",
        remedy="Run `pip uninstall torchao`, or install a newer torch.",
        source="https://github.com/unslothai/unsloth/issues/7992",
    ),
    Fault(
        "vllm-amdsmi",
        # Under WSL amdsmi cannot reach the card, and recent releases of vLLM ask torch instead.
        systems=(LINUX,),
        versions=Versions(ROCM),
        packages=("vllm",),
        when=conditions.lacks_amdsmi,
        cause="vLLM finds AMD GPUs through amdsmi, which is not installed, so it cannot start.",
        remedy="Install your ROCm's own, as with `pip install /opt/rocm/share/amd_smi`.",
        source="https://github.com/vllm-project/vllm/issues/24576",
    ),
    Fault(
        "sglang-aiter",
        cards=_RADEONS,
        packages=("sglang",),
        setting=Setting((USE_AITER,), conditions.is_on),
        cause="{variable} turns on kernels made for Instinct cards, which can fail on {card}.",
        remedy="Unset {variable}.",
        source="https://github.com/ROCm/TheRock/issues/7897",
    ),
    Fault(
        "wrong-aiter",
        packages=("vllm", "sglang"),
        when=conditions.has_wrong_aiter,
        cause="The installed `aiter` is PyPI's unrelated asyncio library, not AMD's.",
        remedy="Run `pip uninstall aiter`. AMD's package is amd-aiter.",
    ),
    Fault(
        "miopen-cutoff",
        setting=Setting(("MIOPEN_SEARCH_CUTOFF",), conditions.is_empty),
        cause="{variable} is set but empty, which makes MIOpen throw.",
        remedy="Unset {variable}.",
    ),
    # Slowness.
    Fault(
        "ubuntu-kernel",
        systems=(LINUX,),
        versions=Versions(UBUNTU_KERNEL, since="7.0.0-28", before="7.0.0-30"),
        cause="Ubuntu's kernel {version} stalls copies to the GPU, so weights load for minutes.",
        remedy="Upgrade it to 7.0.0-30 or later.",
        source="https://github.com/ROCm/legacy-rocm-build/issues/6523",
    ),
    Fault(
        "linux-kernel",
        systems=(LINUX,),
        versions=Versions(KERNEL, since="7.0.12", before="7.0.13"),
        cause="Linux {version} stalls copies to the GPU, so weights load for minutes.",
        remedy="Upgrade the kernel, or go back to 7.0.11.",
        source="https://github.com/ROCm/legacy-rocm-build/issues/6358",
    ),
    Fault(
        "cudnn-benchmark",
        when=conditions.benchmarks_convolutions,
        cause="The program set torch.backends.cudnn.benchmark, so MIOpen searches at length for "
        "each new size: a first decode can take minutes.",
        remedy="Leave it False.",
        source="https://github.com/unslothai/unsloth/issues/11636",
    ),
    Fault(
        "miopen-find-mode",
        setting=Setting(("MIOPEN_FIND_MODE",), conditions.is_fast_find_mode),
        cause="MIOpen's FAST find mode starts quickly, but picks convolutions up to 2x slower.",
        remedy="Unset {variable}.",
    ),
    # Tips.
    Fault(
        "vllm-queues",
        cards=_cards("gfx1201"),
        systems=(LINUX,),
        packages=("vllm",),
        setting=Setting(("GPU_MAX_HW_QUEUES",), conditions.is_unset),
        cause="On {card}, vLLM starts at random in a state that decodes 20% slower.",
        remedy="Set GPU_MAX_HW_QUEUES=1.",
        source="https://github.com/ROCm/legacy-rocm-build/issues/6347",
        level=TIP,
    ),
    Fault(
        "aotriton-gfx1151",
        cards=_cards("gfx1151"),
        setting=Setting((aotriton.VARIABLE,), conditions.is_unset),
        when=conditions.attention_is_held_back,
        cause="On {card} this torch uses slow math attention. The fused kernel can give NaN at "
        "head dim 72 in compiled code that we cannot repair.",
        remedy="To accept that risk, set {variable}=1.",
        level=TIP,
    ),
    Fault(
        "sglang-needs-aiter",
        cards=_RADEONS,
        packages=("sglang",),
        when=conditions.sglang_lacks_aiter,
        cause="SGLang's text server imports aiter on every AMD GPU, even where it does not use it.",
        remedy="Install AMD's package, amd-aiter.",
        level=TIP,  # SGLang may be here for its diffusion models.
    ),
    Fault(
        "aiter-rows",
        cards=_cards("gfx1250"),  # Only there does a shipped rule send calls to aiter.
        when=conditions.aiter_lacks_rows,
        cause="aiter has no tuned GEMM rows for {card}, so gemm may gain little.",
        remedy="Upgrade amd-aiter, or run `rocm-boost tune`.",
        level=TIP,
    ),
)


def variables(system: str) -> list[str]:
    """The environment variables that the rows for this system read."""
    rows = (fault for fault in FAULTS if system in fault.systems)
    return [name for fault in rows if fault.setting for name in fault.setting.names]
