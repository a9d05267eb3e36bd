"""Copy each head's tokens next to each other before long attention, which an APU's cache needs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rocm_boost.calls.sdpa.spec import SdpaSpec
from rocm_boost.dispatch.patch import Example, Implementation, Patch
from rocm_boost.patches._common import at_least, exactly, not_half, stock_if_out_of_memory

if TYPE_CHECKING:
    from rocm_boost.calls.sdpa.call import SdpaCall


def _guard(spec: SdpaSpec) -> str | None:
    cause = spec.unsupported or not_half(spec.dtype)
    return cause or (None if spec.strided else "each head is contiguous already")


@stock_if_out_of_memory
def _run(call: SdpaCall) -> Any:
    from rocm_boost.ops.layout import laid_out_like

    output = call.sdpa(*(tensor.contiguous() for tensor in call.inputs()))
    # No extra copy: the host would make this one when it joins the heads.
    return laid_out_like(call.query, output)


PATCH = Patch(
    "kv-layout",
    "Makes each head contiguous before long attention",
    (
        Implementation(
            SdpaSpec, _guard, lambda _: [{}], lambda *_: _run, gate=frozenset({"gfx1151"})
        ),
    ),
    parameters=(
        at_least("min_tokens", "fewest queries and keys", 5120, lambda s: min(s.queries, s.keys)),
        exactly("head_dim", "size of a head", 128),
    ),
    examples=(
        Example(
            "Wan 2.2, 18,600 tokens",
            "diffusers:attention",
            {"tokens": 18600, "heads": 40, "head_dim": 128},
            small={"tokens": 300, "heads": 2},
        ),
    ),
)
