"""For each known fault: a machine that has it, others that do too, and those just outside."""

from typing import NamedTuple

EXPERIMENTAL = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"
EXPANDS = "expandable_segments:True"
SPLITS = f"garbage_collection_threshold:0.8,max_split_size_mb:128,{EXPANDS}"

WINDOWS = ("Windows", "11")
WSL = ("Linux", "6.6.87.2-microsoft-standard-WSL2")

# The files by which a package is recognised.
VLLM = {"vllm": {}, "amdsmi": {}}
SGLANG = {"sglang": {}}
MOE = {"transformers": {"integrations/moe.py": "torch._grouped_mm(input, weight, offs=offs)"}}
TRITON = {"triton": {"runtime/build.py": "compilers = 'clang-cl.exe', 'tcc.exe'"}}
FLOAT8 = "float8/distributed_utils.py"
COLLECTIVES = "import torch.distributed._functional_collectives as funcol\n"
TORCHAO = {"torchao": {FLOAT8: f"import torch\n{COLLECTIVES}"}}
QUARK = "srt/layers/quantization/quark_int4fp8_moe.py"
NEEDS_AITER = {"sglang": {QUARK: "if _is_hip:\n    from aiter import ops\n"}}
WRONG_AITER = {"aiter": {"gated_aiter.py": ""}}


def aiter(rows_for):
    table = f"gfx,cu_num,M,N,K\n{rows_for},256,1,2,3\n"
    return {"aiter": {"tuned_gemm.py": "", "configs/bf16_tuned_gemm.csv": table}}


def linux(release):
    return {"system": ("Linux", release)}


def rocm(release):
    return {"torch": f"2.12.0+rocm{release}"}


def env(**variables):
    return {"env": variables}


class Computer(NamedTuple):
    """By default, one with nothing wrong."""

    cards: str = "gfx1100"
    system: tuple = ("Linux", "6.17.0-35-generic")
    torch: str = "2.12.0+git13eab2b"
    hip: str = "7.1.25424"
    packages: dict = {}  # noqa: RUF012
    env: dict = {}  # noqa: RUF012
    aotriton: str | None = None
    images: tuple = ("gfx110x", "gfx115x", "gfx120x")
    torch_files: dict = {}  # noqa: RUF012
    msvc: bool = True
    cudnn: dict = {}  # noqa: RUF012


class Case(NamedTuple):
    machine: Computer
    says: str
    also: list
    """Changes after which it still hears of the fault."""
    outside: list
    """Changes after which it hears nothing of it."""


CASES = {
    "expandable-segments": Case(
        Computer("gfx1201", env={"PYTORCH_ALLOC_CONF": EXPANDS}),
        "on gfx1201. Remove it from PYTORCH_ALLOC_CONF.",
        [
            env(PYTORCH_HIP_ALLOC_CONF=SPLITS),
            env(PYTORCH_CUDA_ALLOC_CONF='"expandable_segments : true"'),
            {"cards": "gfx1036 gfx1201"},
        ],
        [{"cards": "gfx1200"}, env(), env(PYTORCH_ALLOC_CONF="expandable_segments:False")],
    ),
    "expandable-split": Case(
        Computer(**rocm("7.14.0"), env={"PYTORCH_CUDA_ALLOC_CONF": SPLITS}),
        "with ROCm 7.14.0. Remove it from PYTORCH_CUDA_ALLOC_CONF.",
        [
            rocm("7.14"),
            rocm("7.14.1"),
            rocm("7.14.0a20260624"),
            env(PYTORCH_ALLOC_CONF=f"{EXPANDS}, max_split_size_mb:512"),
            env(PYTORCH_HIP_ALLOC_CONF=SPLITS),
        ],
        [
            {"cards": "gfx1101"},
            {"system": WINDOWS},
            rocm("7.1.4"),
            rocm("7.13.0"),
            rocm("7.15.0a20260723"),
            env(PYTORCH_ALLOC_CONF=EXPANDS),
            env(PYTORCH_ALLOC_CONF="max_split_size_mb:128,expandable_segments:False"),
            # torch reads only one of the two.
            env(PYTORCH_ALLOC_CONF=EXPANDS, PYTORCH_HIP_ALLOC_CONF="max_split_size_mb:128"),
        ],
    ),
    "aotriton-nan": Case(
        Computer(aotriton="0.11.0", env={EXPERIMENTAL: "1"}),
        "AOTriton 0.11.0 gives NaN on gfx1100",
        [],
        [
            {"cards": "gfx1101"},
            {"aotriton": "0.10.0"},
            {"aotriton": "0.11.1"},
            {"aotriton": "unnumbered"},
            env(**{EXPERIMENTAL: "0"}),
        ],
    ),
    "fp32-gemm": Case(
        Computer("gfx1201", **rocm("7.2")),
        "524,288 rows",
        [
            rocm("7.2.4.lw.git7e1940d4"),
            {"system": WINDOWS},
            {"torch": "2.9.1+git8907517", "hip": "7.2.53211-158bd99533"},
        ],
        [
            {"cards": "gfx1200"},
            rocm("7.1.1"),
            {**rocm("7.12.0"), "hip": "7.2.0"},
            {**rocm("7.13.0a20260323"), "hip": "7.2.0"},
            {"torch": "2.12.0", "hip": "unknown"},
        ],
    ),
    "rccl-hang": Case(
        Computer("gfx1201 gfx1201", **rocm("7.2.1")),
        "Set NCCL_PROTO=Simple.",
        [
            {"cards": "gfx1201 gfx1036 gfx1201 gfx1201"},
            env(NCCL_PROTO=""),
            env(NCCL_PROTO="LL,Simple"),
            env(NCCL_PROTO="^LL128"),
        ],
        [
            {"cards": "gfx1201"},
            {"cards": "gfx1201 gfx1100"},
            {"cards": "gfx1100 gfx1100"},
            {"system": WINDOWS},
            rocm("7.1.1"),
            rocm("7.12.0"),
            env(NCCL_PROTO="Simple"),
            env(NCCL_PROTO=" SIMPLE"),
            env(NCCL_PROTO="^LL,LL128"),
        ],
    ),
    "grouped-mm": Case(
        Computer("gfx1200", WINDOWS, **rocm("7.2.1"), packages=MOE),
        "kills the process on gfx1200",
        [
            {"cards": "gfx1201"},
            rocm("7.12.0"),
            rocm("7.13.0a20260318"),
            {"torch": "2.9.0+rocmsdk20251116"},
        ],
        [
            {"cards": "gfx1151"},
            {"cards": "gfx1250"},
            {"system": WSL},
            linux("6.17.0"),
            rocm("7.13.0a20260511"),
            {**rocm("7.13.0"), "hip": "7.2.0"},
            rocm("10.0.0"),
            {"torch": "2.12.0", "hip": "unknown"},
            {"packages": {}},
            {"packages": {"transformers": {}}},
        ],
    ),
    "aotriton-images": Case(
        Computer(aotriton="0.13.0", images=("gfx115x", "gfx120x")),
        "`torch[device-gfx1100]`",
        [{"images": ()}, {"cards": "gfx1201 gfx1101"}, {"cards": "gfx942", "images": ("gfx950",)}],
        [
            {"images": ("gfx110x",)},
            {"images": ("gfx11xx",), "aotriton": "0.11.2"},
            {"cards": "gfx1151 gfx1036"},
            {"cards": "gfx90a", "images": ("gfx90a",)},
            {"cards": "gfx1030"},
            {"aotriton": "0.9.2"},
            {"aotriton": None},
            # A distribution's torch, whose AOTriton is elsewhere.
            {
                "aotriton": None,
                "torch_files": {
                    "include/aotriton/config.h": "#define AOTRITON_VERSION_MAJOR 0\n"
                    "#define AOTRITON_VERSION_MINOR 13\n#define AOTRITON_VERSION_PATCH 0\n"
                },
            },
        ],
    ),
    "miopen-batchnorm": Case(
        Computer("gfx1200", WINDOWS, **rocm("7.2.1"), msvc=False),
        "torch.backends.cudnn.enabled = False",
        [{"cards": "gfx1151"}, rocm("7.12.0a20260223"), rocm("10.0.0")],
        [
            {"cards": "gfx1201"},
            {"system": WSL},
            rocm("7.1.1"),
            {"msvc": True},
            {"cudnn": {"enabled": False}},
        ],
    ),
    "triton-msvc": Case(
        Computer(system=WINDOWS, packages=TRITON, msvc=False),
        "C++ build tools",
        [{"packages": {"triton": {}}}],
        [
            {"system": WSL},
            {"msvc": True},
            {"packages": {}},
            {"packages": {"triton": {"runtime/build.py": "compiler = 'tcc.exe'"}}},
            env(CC="gcc"),
        ],
    ),
    "torchao-distributed": Case(
        Computer(
            system=WINDOWS,
            packages={"diffusers": {}, **TORCHAO},
            torch_files={"lib/torch_python.dll": "\0_initExtension\0"},
        ),
        "pip uninstall torchao",
        [
            {"packages": {"transformers": {}, **TORCHAO}},
            {**linux("6.17.0"), "torch_files": {"lib/libtorch_python.so": "\0_initExtension\0"}},
        ],
        [
            {"torch_files": {"lib/torch_python.dll": "\0_initExtension\0_c10d_init\0"}},
            {"torch_files": {"lib/torch_python.dll": ""}},
            {"torch_files": {}},
            {"packages": TORCHAO},
            {"packages": {"diffusers": {}}},
            {"packages": {"diffusers": {}, "torchao": {FLOAT8: f"if there:\n    {COLLECTIVES}"}}},
        ],
    ),
    "vllm-amdsmi": Case(
        Computer(packages={"vllm": {}}),
        "amdsmi, which is not installed",
        [{"cards": "gfx942"}],
        [{"packages": VLLM}, {"packages": SGLANG}, {"system": WSL}, {"hip": "unknown"}],
    ),
    "sglang-aiter": Case(
        Computer("gfx1201", packages=SGLANG, env={"SGLANG_USE_AITER": "1"}),
        "fail on gfx1201. Unset SGLANG_USE_AITER.",
        [env(SGLANG_USE_AITER="True")],
        [
            {"cards": "gfx1250"},
            {"cards": "gfx942 gfx1036"},
            {"packages": {}},
            env(SGLANG_USE_AITER="false"),
        ],
    ),
    "wrong-aiter": Case(
        Computer(packages=VLLM | WRONG_AITER),
        "amd-aiter",
        [{"packages": SGLANG | WRONG_AITER}],
        [{"packages": WRONG_AITER}, {"packages": VLLM}, {"packages": VLLM | aiter("gfx942")}],
    ),
    "miopen-cutoff": Case(
        Computer(env={"MIOPEN_SEARCH_CUTOFF": ""}),
        "Unset MIOPEN_SEARCH_CUTOFF.",
        [],
        [env(), env(MIOPEN_SEARCH_CUTOFF="0")],
    ),
    "ubuntu-kernel": Case(
        Computer(**linux("7.0.0-28-generic")),
        "kernel 7.0.0-28 stalls",
        [linux("7.0.0-29-generic"), linux("7.0.0-28-lowlatency"), {"cards": "gfx1151"}],
        [
            linux("7.0.0-27-generic"),
            linux("7.0.0-30-generic"),
            linux("7.0.0-280-generic"),
            linux("6.17.0-28-generic"),
            linux("7.0.0-28-pve"),
            linux("7.0.0-28.fc44.x86_64"),
            linux(""),
            {"system": ("FreeBSD", "7.0.0-28-generic")},
        ],
    ),
    "linux-kernel": Case(
        Computer(**linux("7.0.12-200.fc44.x86_64")),
        "Linux 7.0.12 stalls",
        [linux("7.0.12-zen1-1-zen")],
        [
            linux("7.0.11-200.fc44.x86_64"),
            linux("7.0.13-arch1-1"),
            linux("7.0.120"),
            linux("7.0.0-12-generic"),
            linux("7.0.12.1-microsoft-standard-WSL2"),
        ],
    ),
    "cudnn-benchmark": Case(
        Computer(cudnn={"benchmark": True}), "Leave it False.", [], [{"cudnn": {}}]
    ),
    "miopen-find-mode": Case(
        Computer(env={"MIOPEN_FIND_MODE": "fast"}),
        "Unset MIOPEN_FIND_MODE.",
        [env(MIOPEN_FIND_MODE="2")],
        [env(MIOPEN_FIND_MODE="NORMAL"), env(MIOPEN_FIND_MODE="")],
    ),
    "vllm-queues": Case(
        Computer("gfx1201", packages=VLLM),
        "GPU_MAX_HW_QUEUES=1",
        [env(GPU_MAX_HW_QUEUES="")],
        [
            {"cards": "gfx1200"},
            {"system": WSL},
            {"packages": SGLANG},
            env(GPU_MAX_HW_QUEUES="1"),
            env(GPU_MAX_HW_QUEUES="8"),
        ],
    ),
    "aotriton-gfx1151": Case(
        Computer("gfx1151", aotriton="0.11.2"),
        f"set {EXPERIMENTAL}=1.",
        [],
        [
            {"cards": "gfx1100"},
            {"aotriton": "0.12.0"},
            {"aotriton": None},
            env(**{EXPERIMENTAL: "1"}),
        ],
    ),
    "sglang-needs-aiter": Case(
        Computer(packages=NEEDS_AITER),
        "amd-aiter",
        [],
        [
            {"cards": "gfx942"},
            {"packages": {}},
            {"packages": NEEDS_AITER | aiter("gfx942")},
            {"packages": {"sglang": {QUARK: "if _use_aiter:\n    from aiter import ops\n"}}},
        ],
    ),
    "aiter-rows": Case(
        Computer("gfx1250", packages=aiter("gfx942")),
        "no tuned GEMM rows for gfx1250",
        [],
        [{"cards": "gfx950"}, {"packages": aiter("gfx1250")}, {"packages": {}}],
    ),
}
