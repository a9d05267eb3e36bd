"""Programs for `tune` to run on a stand-in GPU. The first argument says which."""

import os
import signal
import subprocess
import sys


def worker():
    """An ordinary Diffusers call, which only the import hook can reach."""
    import torch
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    import rocm_boost
    from tests.rig.stand_in_gpu import stand_in_gpu

    with stand_in_gpu("gfx942"):  # No trial runs on this card but under `tune`.
        rocm_boost.activate()  # torch began to look like a ROCm build only just now.
        dispatch_attention_fn(*torch.randn(3, 1, 600, 2, 16, dtype=torch.float16))


def launcher():
    os.chdir("/")
    subprocess.run([sys.executable, "-m", __spec__.name, "worker"], check=True)
    print(sys.stdin.read().upper(), sys.argv[2:])
    sys.exit(7)


def examples():
    """The built-in search, in which one candidate takes the process down."""
    import diffusers.models.attention_dispatch  # noqa: F401

    from rocm_boost.cli.tune import examples as tune_examples
    from rocm_boost.dispatch.patch import Example
    from rocm_boost.ops import chunked
    from tests.rig.stand_in_gpu import stand_in_gpu, with_examples

    real = chunked.chunked_attention

    def fatal(*args, rows, **kwargs):
        if rows == 256:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*args, rows=rows, **kwargs)

    chunked.chunked_attention = fatal
    shape = {"tokens": 600, "heads": 2, "head_dim": 16}
    good = Example("good", "diffusers:attention", shape, dtype="float16")
    broken = Example("broken", "diffusers:attention", {"tokens": -1, "heads": 1, "head_dim": 16})
    tune_examples.PATCHES = [with_examples("chunking", broken, good, good)]
    with stand_in_gpu("gfx942"):
        sys.exit(tune_examples.main())


def tune():
    """The command itself, believing in a GPU."""
    from rocm_boost import cli
    from rocm_boost.cli.tune import search
    from rocm_boost.hardware.devices import Device

    search.find_gpus = lambda _: ([Device(0, "Stand-in gfx942", "gfx942", 20)], "")
    search.EXAMPLES = (sys.executable, "-m", __spec__.name, "examples")
    sys.exit(cli.main(["tune", *sys.argv[2:]]))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
