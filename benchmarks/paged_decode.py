"""How near does the paged decode kernel come to the GPU's memory bandwidth?

    python -m benchmarks.paged_decode

The kernel's rate counts the cache that it reads, and includes its merge. A device copy's counts the
bytes read and written. Both are replayed from graphs, in turns. Each row shows the best shipped
tile, after checking every tile's output. Pages are shuffled, and hold 16 tokens of bf16.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from benchmarks import interleaved
from rocm_boost.bench import stopwatch
from rocm_boost.hardware import devices
from rocm_boost.ops.paged_attention import paged_attention
from rocm_boost.ops.tiles import decode_tiles

MIB = 2**20
TARGET = 0.65
HEADS, KV_HEADS, PAGE, PACK = 32, 8, 16, 8
BACKENDS = ("ROCM_ATTN", "TRITON_ATTN")
HEAD_DIMS = (64, 128)
BATCHES = ((1, 128), (8, 128), (64, 128), (8, 512), (64, 2048))
"""Sequences, and the MiB of cache that they fill together."""
COPIED_MIB = 1024
ROTATED_MIB = 1024
"""A graph goes through so much in separate caches, like a model's layers, to defeat the L2."""

Arguments = dict[str, Any]
Jobs = Mapping[str, Callable[[], object]]


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device=interleaved.DEVICE, dtype=torch.bfloat16)


def decode_step(backend: str, dim: int, sequences: int, length: int) -> tuple[Arguments, Tensor]:
    """The arguments, and the first sequence's answer in float64."""
    pages, query = sequences * length // PAGE, normal(sequences, HEADS, dim) * 2
    table = torch.randperm(pages, device=query.device).int().view(sequences, -1)
    keys, values = normal(pages, KV_HEADS, PAGE, 2 * dim).transpose(1, 2).split(dim, -1)
    k, v = (cache[table[0]].flatten(0, 1).double() for cache in (keys, values))
    scores = torch.einsum("hgd,khd->hgk", query[0].double().view(KV_HEADS, -1, dim), k)
    answer = torch.einsum("hgk,khd->hgd", (scores * dim**-0.5).softmax(-1), v).flatten(0, 1)
    if backend == "ROCM_ATTN":
        keys = keys.unflatten(3, (-1, PACK)).permute(0, 2, 3, 1, 4).contiguous()
        values = values.permute(0, 2, 3, 1).contiguous()
    return {
        "query": query,
        "key_cache": keys,
        "value_cache": values,
        "page_table": table,
        "starts": table.new_tensor(range(sequences + 1)),
        "lengths": table.new_full((sequences,), length),
        "max_queries": 1,
        "out": torch.empty_like(query),
    }, answer


def run_checked(steps: list[tuple[Arguments, Tensor]], **tile: Any) -> Callable[[], None]:
    def run() -> None:
        for arguments, _ in steps:
            paged_attention(**arguments, **tile)

    for arguments, _ in steps:
        arguments["out"].fill_(torch.nan)
    run()
    for arguments, answer in steps:
        out = arguments["out"]
        if not (out.isfinite().all() and (out[0] - answer).norm() < 0.01 * answer.norm()):
            sys.exit(f"Wrong output with {tile}")
    return run


def replay_times(jobs: Jobs) -> dict[str, stopwatch.Time]:
    graphs = {name: torch.cuda.CUDAGraph() for name in jobs}
    for name, job in jobs.items():
        with torch.cuda.graph(graphs[name]):
            job()
    chosen = []

    @contextlib.contextmanager
    def choose(name: str) -> Iterator[None]:
        chosen[:] = [graphs[name]]
        yield

    def replay() -> None:
        chosen[0].replay()

    ways = {name: functools.partial(choose, name) for name in jobs}
    return stopwatch.interleave(replay, ways, devices.get(0))


def row(backend: str, dim: int, sequences: int, mib: int, copies: Jobs) -> str:
    length = mib * MIB // (sequences * KV_HEADS * dim * 4)
    steps = [decode_step(backend, dim, sequences, length) for _ in range(-(-ROTATED_MIB // mib))]
    tiles = decode_tiles(devices.kernel_target(0), dim)
    jobs = {str(tuple(tile)): run_checked(steps, decode_tile=tile) for tile in tiles}
    times = replay_times({**copies, **jobs})
    best = min(jobs, key=lambda name: times[name].ms)
    ms, copy_ms = times[best].ms / len(steps), min(times[name].ms for name in copies)
    ours, theirs = mib * MIB / ms / 1e6, 2 * COPIED_MIB * MIB / copy_ms / 1e6
    return (
        f"{backend:<12}{dim:>4}{f'{sequences} x {length:,}':>13}{mib:>6}{ms * 1e3:>7.1f}"
        f"{times[best].spread:>8.0%}{ours:>7.0f}{theirs:>7.0f}{ours / theirs:>7.0%}"
        f"  {'met' if ours >= TARGET * theirs else 'MISSED':<8}{best}"
    )


def main() -> None:
    if interleaved.DEVICE == "cpu":
        sys.exit("This benchmark needs a GPU.")
    source = normal(COPIED_MIB * MIB // 2)
    target = torch.empty_like(source)
    copies = {  # The driver's copy can be slower than a kernel's, which would flatter us.
        "driver": functools.partial(target.copy_, source),
        "kernel": functools.partial(torch.neg, source, out=target),
    }
    print(f"{interleaved.hardware()}. The target is {TARGET:.0%} of a copy's rate.")
    print(
        f"{'Layout':<12}{'Dim':>4}{'Tokens':>13}{'MiB':>6}{'us':>7}{'Spread':>8}"
        f"{'GB/s':>7}{'Copy':>7}{'Share':>7}{'':<10}Tile"
    )
    for backend, dim, batch in itertools.product(BACKENDS, HEAD_DIMS, BATCHES):
        print(row(backend, dim, *batch, copies), flush=True)


if __name__ == "__main__":
    main()
