"""What is executed in emulation. Every kernel in rocm_boost/ops needs an entry in CASES."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import bfloat16, float16

from rocm_boost.ops.tiles import decode_tiles, prefill_tiles
from tests.emulator import attention_problems as attention
from tests.emulator import conv_problems as conv
from tests.emulator import dequantize_problems as dequantize
from tests.emulator import expert_problems as experts
from tests.emulator import gemm_problems as gemm
from tests.emulator import gguf_problems as gguf
from tests.emulator import paged_problems as paged
from tests.emulator import rope_problems as rope


class Case(NamedTuple):
    kernel: str
    """The name of the Triton function that the problems launch."""
    settings: Callable
    """From a GPU family to keywords for `problems`, one set for each tile. CI takes the first."""
    problems: Callable
    """Yields `Problem`s. Compiling takes longest, so they should share one compiled variant."""
    has_loop: bool = True
    """Real sizes get a loop, so a problem whose loop was unrolled away would test other code."""
    in_ci: bool = True
    """False leaves a further form of a kernel to `--every-tile`, to save CI's time."""
    may_spill: bool = True

    def check(self, card, setting):
        for problem in self.problems(**setting):
            problem.check(card)
        assembly = card.launched[self.kernel].assembly
        assert not self.has_loop or "Loop Header" in assembly, "too small a problem for a loop"
        assert self.may_spill or "scratch_" not in assembly, "it spills registers"


def _masked(problems, dtype, dim, *, in_ci=False, **kind):
    row_mask = problems is attention.row_mask
    settings = partial(attention.settings, dtype=dtype, first_dim=dim, row_mask=row_mask)
    return Case("attention_kernel", settings, partial(problems, **kind), in_ci=in_ci)


def _paged(name, form, dims=(), *, in_ci=False):
    """Prefill and decode in one form: with every tile, or with the first at each of `dims`."""
    steps = {"prefill": (prefill_tiles, paged.prefill), "decode": (decode_tiles, paged.decode)}
    return {
        f"paged-{step}-{name}": Case(
            "paged_kernel",
            partial(paged.first_tiles, row, dims) if dims else partial(paged.every_tile, row),
            partial(problems, form),
            in_ci=in_ci,
        )
        for step, (row, problems) in steps.items()
    }


def _conv(product, form, size="usual", *, tiles=conv.first_tile, in_ci=False):
    settings, problems = partial(tiles, product, form), partial(conv.layer, product, form, size)
    return {f"conv-{product}-{form}-{size}": Case("conv_kernel", settings, problems, in_ci=in_ci)}


CASES = {
    "dense-attention": Case(
        "attention_kernel",
        partial(attention.settings, dtype=bfloat16, first_dim=72),
        attention.dense,
    ),
    "dense-attention-fp16": Case(
        "attention_kernel",
        partial(attention.settings, dtype=float16, first_dim=128, spare_columns=8),
        attention.dense,
    ),
    "packed-attention": Case(
        "attention_kernel",
        partial(attention.settings, dtype=bfloat16, first_dim=64, spare_columns=8),
        attention.packed,
    ),
    "packed-attention-fp16": Case(
        "attention_kernel",
        partial(attention.settings, dtype=float16, first_dim=80),
        attention.packed,
        in_ci=False,
    ),
    **_conv("bf16", "aligned", tiles=conv.every_tile, in_ci=True),
    **_conv("bf16", "strided", tiles=conv.every_tile),
    **_conv("bf16", "pre-padded", "large"),
    **_conv("bf16", "odd"),
    **_conv("bf16", "channels-last"),
    **_conv("bf16", "channels-last-rgb", "large"),
    **_conv("bf16", "temporal", "wide"),
    **_conv("bf16", "dilated"),
    **_conv("fp16", "pre-padded", tiles=conv.every_tile),
    **_conv("fp16", "strided-channels-last", "large"),
    **_conv("fp16", "odd", "wide"),
    **_conv("split", "aligned", tiles=conv.every_tile),
    **_conv("split", "temporal-odd", tiles=conv.every_tile),
    **_conv("split", "channels-last-rgb", in_ci=True),
    **_conv("split", "pre-padded", "wide"),
    **_conv("fp32", "aligned"),
    **_conv("fp32", "temporal-odd", tiles=conv.every_tile),
    "key-mask-additive": _masked(attention.key_mask, bfloat16, 128, additive=True, in_ci=True),
    "key-mask-boolean-fp16": _masked(attention.key_mask, float16, 72, additive=False),
    "row-mask-additive": _masked(attention.row_mask, bfloat16, 128, additive=True, aligned=True),
    "row-mask-boolean": _masked(attention.row_mask, bfloat16, 72, additive=False, aligned=True),
    "row-mask-odd-fp16": _masked(attention.row_mask, float16, 64, additive=True, aligned=False),
    "dequantize": Case(
        "dequantize_kernel",
        partial(dequantize.settings, dtype=float16),
        dequantize.slab,
        has_loop=False,
    ),
    "dequantize-bf16": Case(
        "dequantize_kernel",
        partial(dequantize.settings, dtype=bfloat16),
        dequantize.slab,
        has_loop=False,
        in_ci=False,
    ),
    "expert-blocks": Case("split_kernel", experts.settings, experts.split),
    "gemm": Case("gemm_kernel", partial(gemm.settings, dtype=bfloat16), gemm.aligned),
    "odd-gemm-fp16": Case("gemm_kernel", partial(gemm.settings, dtype=float16), gemm.odd_sizes),
    "gguf": Case("gguf_kernel", gguf.settings, gguf.weight, has_loop=False, may_spill=False),
    "rope": Case("rope_kernel", rope.settings, rope.rotation, has_loop=False, may_spill=False),
    **_paged("packed", paged.PACKED, in_ci=True),
    **_paged("token-major-fp16", paged.TOKEN_MAJOR | paged.FLOAT16),
    **_paged("token-major", paged.TOKEN_MAJOR, (128,)),
    **_paged("packed-small", paged.PACKED | paged.SMALL, (128,)),
    **_paged("unusual", paged.UNUSUAL | paged.SMALL, (72, 320), in_ci=True),
    **_paged("large-pages-fp16", paged.LARGE_PAGES | paged.FLOAT16, (96,)),
    "paged-merge": Case(
        "merge_kernel",
        partial(paged.first_tiles, decode_tiles, (128, 512)),
        partial(paged.merge, paged.PACKED),
        has_loop=False,
    ),
}
