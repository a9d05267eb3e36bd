"""Does a script that calls only a compiled Diffusers model get a winner? It needs a GPU.

    ROCM_BOOST_ARCH=gfx1100 python -m benchmarks.compiled_model [--mode MODE] [--dynamic] [--cudnn]

The script runs three times from an empty store, and only the hook patches it. The model is
PixArt-Sigma's transformer at full width and 1024x1024, with 3 blocks of random weights. The last
run also compiles it with every patch off, and times the two in turns.
"""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

RUNS = 3


def script(options: argparse.Namespace) -> None:
    import torch
    from diffusers import PixArtTransformer2DModel

    import rocm_boost
    from rocm_boost import runtime
    from rocm_boost.bench import stopwatch
    from rocm_boost.bench.workloads.inputs import Inputs
    from rocm_boost.hardware import devices
    from rocm_boost.state import process

    torch.set_grad_enabled(False)
    torch.backends.cuda.enable_cudnn_sdp(options.cudnn)
    inputs = Inputs("cuda", torch.bfloat16)
    torch.manual_seed(0)
    widths = {"caption_channels": 4096, "use_additional_conditions": False}
    model = PixArtTransformer2DModel(num_layers=3, **widths).to("cuda", torch.bfloat16).eval()
    arguments = {
        "hidden_states": inputs.normal(2, 4, 128, 128),
        "encoder_hidden_states": inputs.normal(2, 300, 4096),
        "timestep": inputs.integers([500, 500]),
    }
    compiling = {"mode": options.mode, "dynamic": options.dynamic or None, "fullgraph": True}
    boosted = torch.compile(lambda given: model(**given).sample, **compiling)
    for _ in range(3):
        output = boosted(arguments).clone()
    report = rocm_boost.status()
    calls = {patch["name"]: patch["calls"] for patch in report["patches"] if patch["calls"]}
    bits = hashlib.sha256(output.view(torch.uint8).cpu().numpy()).hexdigest()[:12]
    print(f"run {options.run}: {process.trial_seconds:.1f} s of trials, bits {bits}, calls {calls}")
    if options.run < RUNS:
        return
    for result in report["measured"]["results"]:
        print(f"  {result['shape']}: {result['choice']}, {result['speedup']}x")
    stock = torch.compile(lambda given: model(**given).sample, **compiling)
    chosen = [boosted]

    @contextlib.contextmanager
    def without_us() -> Iterator[None]:
        with runtime.using(runtime.STOPPED):
            chosen.append(stock)
            yield
            chosen.pop()

    with without_us():
        for _ in range(3):
            difference = (stock(arguments) - output).abs().max() / output.abs().max()
    ways = {"boosted": contextlib.nullcontext, "stock": without_us}
    for _ in range(2):  # A switch may make the compiler trace again.
        times = stopwatch.interleave(lambda: chosen[-1](arguments), ways, devices.get(0))
    before, after = times["stock"].ms, times["boosted"].ms
    print(
        f"{torch.cuda.get_device_name()}: a step takes {before:.2f} ms stock, {after:.2f} boosted"
    )
    print(f"{before / after:.3f}x; the outputs differ by {difference:.1e} of the largest value")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--mode", help="torch.compile's, such as reduce-overhead")
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--cudnn", action="store_true", help="leave cuDNN on; no AMD card has it")
    parser.add_argument("--run", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        script(options)
        return
    with tempfile.TemporaryDirectory() as home:
        # Inductor times its own kernels too, which would change the bits from run to run.
        variables = {"ROCM_BOOST_HOME": home, "TORCHINDUCTOR_DETERMINISTIC": "1"}
        for run in range(1, RUNS + 1):
            command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], f"--run={run}"]
            subprocess.run(command, env=os.environ | variables, check=True)


if __name__ == "__main__":
    main()
