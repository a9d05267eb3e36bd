"""A program with workers, each of which writes down the patches that took its call.

Run as `python -m tests.runtime.worker FOLDER [METHOD...]`, or under torchrun.
"""

import json
import multiprocessing
import os
import sys
from pathlib import Path


def work(file):
    import torch
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    import rocm_boost

    query, key, value = torch.randn(3, 1, 600, 2, 128, dtype=torch.bfloat16)
    output = dispatch_attention_fn(query, key, value)
    scores = torch.einsum("bqhd,bkhd->bhqk", query.double(), key.double()) / 128**0.5
    expected = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), value.double())
    torch.testing.assert_close(output.double(), expected, atol=0.01, rtol=0.01)
    patches = rocm_boost.status()["patches"]
    Path(file).write_text(json.dumps({p["name"]: [p["state"], p["calls"]] for p in patches}))


def start(method, file):
    worker = multiprocessing.get_context(method).Process(target=work, args=[file])
    worker.start()
    worker.join()


if __name__ == "__main__":
    folder, *methods = sys.argv[1:]
    work(Path(folder, os.environ.get("RANK", "parent")))
    for method in methods:
        start(method, Path(folder, method))
