"""Long attention a few hundred queries at a time, which RDNA's fused kernels run far faster."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rocm_boost.calls.sdpa.spec import UNSUPPORTED_MASK, SdpaSpec
from rocm_boost.dispatch.patch import Example, Implementation, Objection, Patch, Values
from rocm_boost.patches._common import ROWS, at_least, exactly, not_half
from rocm_boost.tuning.trial_call import Runner
from rocm_boost.verdicts import Decline, Why

if TYPE_CHECKING:
    from rocm_boost.calls.sdpa.call import SdpaCall

# gfx1200 was not timed, but runs gfx1201's kernels.
_GATE = frozenset({"gfx1151", "gfx1200", "gfx1201"})


def _guard(spec: SdpaSpec) -> str | None:
    if spec.causal:
        return "causal attention"
    if spec.unsupported_mask:
        return UNSUPPORTED_MASK
    return spec.unsupported or not_half(spec.dtype)


def _rule(spec: SdpaSpec) -> str | None:
    if spec.masked:
        return "only calls without a mask were timed"
    return None if spec.dtype == "bfloat16" else "only bfloat16 was timed"


def _candidates(spec: SdpaSpec) -> list[Values]:
    return [{"rows": rows} for rows in (512, 2048, 1024, 256, 4096)]


def _fits(spec: SdpaSpec, values: Values) -> Objection:
    return (
        None
        if spec.queries > int(values["rows"])
        else Decline(Why.NO_EFFECT, "the queries fit in one chunk")
    )


def _prepare(spec: SdpaSpec, values: Values) -> Runner:
    from rocm_boost.ops.chunked import chunked_attention

    rows = int(values["rows"])

    def run(call: SdpaCall) -> Any:
        options: dict[str, Any] = {"scale": call.scale, "grouped": call.grouped}
        return chunked_attention(
            *call.inputs(), call.mask, rows=rows, sdpa=call.function, **options
        )

    return run


PATCH = Patch(
    "chunking",
    "Runs long attention 512 queries at a time",
    (Implementation(SdpaSpec, _guard, _candidates, _prepare, gate=_GATE, rule=_rule, fits=_fits),),
    parameters=(
        ROWS,
        at_least("min_tokens", "fewest queries and keys", 8192, lambda s: min(s.queries, s.keys)),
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
    linear_memory=True,
)
