"""The program that plain `tune` runs: each built-in example once, which starts its trial."""

from __future__ import annotations

import sys

from rocm_boost import console, installed, log, registry, runtime
from rocm_boost.bench import workbench, workloads
from rocm_boost.dispatch.patch import Example
from rocm_boost.hardware import devices
from rocm_boost.hardware.devices import Device
from rocm_boost.patches import PATCHES
from rocm_boost.settings import Settings


def main() -> int:
    chosen = runtime.read_settings()
    try:
        with workbench.stdout_to_stderr():
            workloads.require("torch")
            # Not left to the import hook, which may be missing.
            with runtime.using(chosen):
                device = workbench.open_device()  # Starting the GPU checks `aotriton`.
                examples = _examples(chosen)
                for number, example in enumerate(examples, 1):
                    console.error(f"[{number}/{len(examples)}] {example.title}")
                    if cause := _run(example, device):
                        console.error(f"skipped: {cause}")
                    workbench.release_memory(device)
    except KeyboardInterrupt:
        return console.INTERRUPTED
    return 0


def _examples(chosen: Settings) -> list[Example]:
    """Without repeats: every patch that could take a call joins its one race."""
    found: dict[str, Example] = {}
    for patch in PATCHES:
        for example in () if patch.name in chosen.disabled else patch.examples:
            host = workloads.host_of(example.workload)
            if host not in registry.LIBRARIES or installed.folder(host):
                call = (example.workload, example.dtype, sorted(example.shape.items()))
                found.setdefault(repr(call), example)
    return list(found.values())


def _run(example: Example, device: Device) -> str | None:
    """Why the example could not run, if it could not."""
    try:
        workbench.build(example, device).run()
        devices.synchronize(device.index)
    except workloads.HostMissing as missing:
        return str(missing)
    except Exception as error:
        if devices.is_out_of_memory(error):
            return "out of memory"
        devices.synchronize(device.index)  # After a GPU fault this raises, and `tune` starts anew.
        return log.summary(error)
    return None


if __name__ == "__main__":
    sys.exit(main())
