"""What masks and large logits cost our attention kernel, against its own plain call.

    python -m benchmarks.attention_masks [--dim 80 ...] [--small]

Each shape's calls are timed in turns, in one process. torch's SDPA runs each of them too, for its
time and its error against float64. The exit status is 1 if a target is missed or an error is over
twice torch's. `--small` checks the outputs on a CPU, under TRITON_INTERPRET=1.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import triton
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.interleaved import DEVICE, hardware
from rocm_boost.bench import stopwatch
from rocm_boost.bench.workloads import reference
from rocm_boost.bench.workloads.inputs import Inputs
from rocm_boost.hardware import devices
from rocm_boost.ops.attention import attention

PADDING_TARGET, LOGITS_TARGET = 0.9, 1 / 1.2
"""The least speed, as a share of the plain call's."""
CHECKED_ROWS = 1024
_COLUMNS = "{:38} {:>8} {:>7} {:>8} {:>7} {:>9} {:>14}  {}"


class Case(NamedTuple):
    title: str
    mask: Tensor | None = None
    gain: float = 1
    """Multiplies the queries and the keys."""
    target: float = 0


def cases(tokens: int, dtype: torch.dtype) -> list[Case]:
    def added(seen: Tensor, hidden: float) -> Tensor:
        return torch.zeros_like(seen, dtype=dtype).masked_fill(~seen, hidden)

    keys = torch.arange(tokens, device=DEVICE)[None]
    # Hidden keys are skipped, so the hardest padding is the shortest.
    short, hole = keys < tokens - 3, (keys < tokens // 128 + 1) | (keys >= tokens // 16)
    lowest, padding = torch.finfo(dtype).min, {"target": PADDING_TARGET}
    return [
        Case("No mask"),
        Case("3 keys of padding, boolean", short, **padding),
        Case("3 keys of padding, lowest number", added(short, lowest), **padding),
        Case("Padding after the text, boolean", hole, **padding),
        Case("Padding after the text, -10,000", added(hole, -10000), **padding),
        Case("Every fifth key hidden", keys % 5 > 0),
        Case("Chroma's mask of scores", (hole & hole.T).to(dtype)),
        Case("q and k scaled by 6", gain=6, target=LOGITS_TARGET),
        Case("q and k scaled by 20", gain=20),
    ]


def error(output: Tensor, inputs: list[Tensor], mask: Tensor | None) -> float:
    """Against float64, over the first head's first rows."""
    query, key, value = (tensor[0, :1].transpose(0, 1) for tensor in inputs)
    bias = None if mask is None else mask[:CHECKED_ROWS]
    if bias is not None and bias.dtype == torch.bool:
        bias = bias.double().log()
    exact = reference.attention(query[:CHECKED_ROWS], key, value, bias=bias)[:, 0]
    return float((output[0, 0, :CHECKED_ROWS] - exact).norm() / exact.norm())


def timed(calls: dict[str, Callable[[], Tensor]]) -> dict[str, stopwatch.Time]:
    current: list[Callable[[], Tensor]] = []

    @contextlib.contextmanager
    def making(call: Callable[[], Tensor]) -> Iterator[None]:
        current[:] = [call]
        yield

    def call_current() -> Tensor:
        return current[0]()

    ways = {name: functools.partial(making, call) for name, call in calls.items()}
    return stopwatch.interleave(call_current, ways, devices.get(0))


def print_shape(tokens: int, heads: int, dim: int, dtype: torch.dtype) -> bool:
    """Returns whether every target was met."""
    seeds = Inputs(DEVICE, dtype)
    query, key, value = (seeds.normal(1, tokens, heads, dim).transpose(1, 2) for _ in range(3))
    every, errors = cases(tokens, dtype), {}
    calls: dict[str, Callable[[], Tensor]] = {}
    functions: dict[str, Callable[..., Tensor]] = {
        "ours": attention,
        "torch": scaled_dot_product_attention,
    }
    for who, function in functions.items():
        for case in every:
            name, inputs = f"{who}: {case.title}", [query * case.gain, key * case.gain, value]
            mask = None if case.mask is None else case.mask[None, None]
            calls[name] = functools.partial(function, *inputs, mask)
            errors[name] = error(calls[name](), inputs, case.mask)
    times = timed(calls) if DEVICE == "cuda" else {}

    print(f"\n{tokens:,} tokens, {heads} heads of {dim}")
    titles = ("", "ms", "spread", "of plain", "target", "torch ms", "torch's error", "")
    print(_COLUMNS.format(*titles).rstrip())
    all_met = True
    for case in every:
        ours, theirs = f"ours: {case.title}", f"torch: {case.title}"
        share = errors[ours] / errors[theirs]
        is_met, figures = share <= 2, [""] * 5
        if times:
            ms, spread = times[ours]
            speed = times["ours: No mask"].ms / ms
            is_met &= speed >= case.target
            target = f"{case.target:.2f}x" if case.target else ""
            figures = [f"{ms:.3f}", f"{spread:.0%}", f"{speed:.2f}x", target]
            figures.append(f"{times[theirs].ms:.3f}")
        verdict = "" if is_met else "MISSED"
        print(_COLUMNS.format(case.title, *figures, f"{share:.2f}x", verdict).rstrip(), flush=True)
        all_met &= is_met
    return all_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", nargs="+", type=int, default=[8192])
    parser.add_argument("--heads", type=int, default=16)
    parser.add_argument("--dim", nargs="+", type=int, default=[64, 80, 128])
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--small", action="store_true", help="one small shape, for a CPU")
    args = parser.parse_args()
    if DEVICE == "cpu" and not (args.small and triton.knobs.runtime.interpret):
        parser.error("without a GPU, set TRITON_INTERPRET=1 and pass --small")
    shapes = [(tokens, args.heads, dim) for tokens in args.tokens for dim in args.dim]
    if args.small:
        shapes = [(136, 1, 80)]
    print(f"{hardware()}, Triton {triton.__version__}, {args.dtype}")
    dtype = getattr(torch, args.dtype)
    met = [print_shape(tokens, heads, dim, dtype) for tokens, heads, dim in shapes]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
