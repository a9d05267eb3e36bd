"""Long attention a few hundred queries at a time, which RDNA's fused kernels run far faster."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rocm_boost.patches._common import ROWS, at_least, exactly, not_half
from rocm_boost.patching.records import Example, Moot, Patch, Site, Values
from rocm_boost.routes import seams
from rocm_boost.routes.facts import Attention
from rocm_boost.tuning.trial import Runner

if TYPE_CHECKING:
    from rocm_boost.routes.attention_call import AttentionCall

# gfx1200 was not timed, but runs gfx1201's kernels.
_GATE = frozenset({"gfx1151", "gfx1200", "gfx1201"})


def _guard(call: Attention) -> str | None:
    if call.compiled:
        return "under torch.compile"
    if call.masked or call.causal:
        return "a mask, or causal attention"
    return call.unusual or not_half(call.dtype)


def _rule(call: Attention) -> str | None:
    return None if call.dtype == "bfloat16" else "only bfloat16 was timed"


def _fits(call: Attention, values: Values) -> str | None:
    return None if call.queries > int(values["rows"]) else Moot("the queries fit in one chunk")


def _prepare(facts: Attention, values: Values) -> Runner:
    from rocm_boost.ops.chunked import chunked_attention

    rows = int(values["rows"])

    def run(call: AttentionCall) -> Any:
        return chunked_attention(
            *call.inputs(), rows=rows, scale=call.scale, grouped=call.grouped, sdpa=call.function
        )

    return run


PATCH = Patch(
    "chunking",
    "Runs long attention 512 queries at a time",
    tuple(
        Site(
            seam,
            _guard,
            lambda _: [{"rows": rows} for rows in (512, 2048, 1024, 256, 4096)],
            _prepare,
            _GATE,
            _rule,
            _fits,
        )
        for seam in seams.DIFFUSERS_ATTENTION
    ),
    parameters=(
        ROWS,
        at_least("min_tokens", "fewest queries and keys", 8192, lambda c: min(c.queries, c.keys)),
        exactly("heads", "number of heads", 32),
        exactly("head_dim", "size of a head", 128),
    ),
    examples=(
        Example(
            "Qwen-Image-2.1, 1536x1536",
            "diffusers:qwen_attention",
            {"tokens": 9216, "prefix": 256},
            small={"tokens": 600, "prefix": 40, "heads": 2},
        ),
    ),
    lean=True,
)
