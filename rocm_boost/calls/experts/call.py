"""One call of a host's launcher of a fused MoE kernel, by the names of its arguments."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rocm_boost.calls.experts.spec import ExpertsSpec
from rocm_boost.dispatch.call import Call

if TYPE_CHECKING:
    from torch import Tensor

Config = Mapping[str, Any]
"""The kernel's tile and Triton's options, under the kernel's own names."""

_ROUTING = ("sorted_token_ids", "expert_ids", "num_tokens_post_padded")
_SPARSE = 4
"""A host leaves the rows unsorted only with at least so many experts for each of them."""


@dataclass(slots=True)
class ExpertsCall(Call):
    """`A` has a row for each token, or for each row of `C`. `C` is [tokens, top_k, N]."""

    launcher: Callable[..., Any]
    arguments: dict[str, Any]
    describer: Callable[[dict[str, Any]], ExpertsSpec]
    config_for: Callable[[int], Config]
    """What the host would choose for this layer, given a number of tokens."""

    def describe(self) -> ExpertsSpec:
        return self.describer(self.arguments)

    def stock(self) -> Any:
        return self.launcher(**self.arguments)

    def retiled(self, config: Config) -> Any:
        """The tile is at most as high as the blocks that the host has dealt the rows into."""
        arguments = self.arguments
        old, new = arguments["config"]["BLOCK_SIZE_M"], config["BLOCK_SIZE_M"]
        changes: dict[str, Any] = {"config": config}
        if new > old:
            changes["config"] = {**config, "BLOCK_SIZE_M": old}
        elif new < old and arguments["sorted_token_ids"] is not None:
            from rocm_boost.ops import expert_blocks

            count = arguments["A"].size(0) * arguments["top_k"]
            routing = (arguments[name] for name in _ROUTING)
            blocks = expert_blocks.split(*routing, count=count, old=old, new=new)
            changes.update(zip(_ROUTING, blocks, strict=True))
        return self.launcher(**arguments | changes)

    def inputs(self) -> list[Tensor]:
        scales = self.arguments.get("A_scale")  # torch cannot take the maximum of FP8.
        return [self.arguments["A"] if scales is None else scales]

    def seeded(self, sizes: Mapping[str, int]) -> ExpertsCall:
        """It reads the program's own weights, which are most of a model and too large to copy."""
        from rocm_boost.calls.experts import routing
        from rocm_boost.calls.seeds import Seeds

        live, tokens = self.arguments, sizes["tokens"]
        seeds, config = Seeds(live["C"].device), self.config_for(tokens)
        experts, top_k, block = live["B"].size(0), live["C"].size(1), config["BLOCK_SIZE_M"]
        rows = tokens * top_k // live["top_k"]
        # A rank may hold fewer experts than a token chooses.
        picks = [index % experts for index in range(top_k)]
        chosen = seeds.shuffled(tokens * experts).view(tokens, experts).argsort(1)[:, picks]
        values: dict[str, Any] = {
            "A": seeds.with_rows(live["A"], rows),
            "C": seeds.with_rows(live["C"], tokens),
            "config": config,
        }
        if self._stays_unsorted(tokens) and _SPARSE * tokens * top_k <= experts:
            values.update(zip(_ROUTING, routing.unsorted(chosen, block), strict=True))
        else:
            values.update(zip(_ROUTING, routing.aligned(chosen, experts, block), strict=True))
        if (weights := live["topk_weights"]) is not None:
            values["topk_weights"] = seeds.scales(weights.new_empty(tokens, top_k))
        if (scales := live.get("A_scale")) is not None:
            is_by_row = scales.ndim == 2 and (live["per_channel_quant"] or live.get("block_shape"))
            values["A_scale"] = seeds.scales(scales, (rows, scales.size(1)) if is_by_row else None)
        return dataclasses.replace(self, arguments=live | values)

    def _stays_unsorted(self, tokens: int) -> bool:
        """Whether to seed unsorted rows, where they are sparse enough.

        For one token both forms cost the same, and the host compiles the unsorted one in any case.
        """
        takes_unsorted = "A_scale" in self.arguments  # The launcher for int4 does not.
        return self.arguments["sorted_token_ids"] is None or (tokens == 1 and takes_unsorted)

    def on_scratch_output(self) -> ExpertsCall:
        from rocm_boost.ops.layout import zeros_with_strides_of

        scratch = zeros_with_strides_of(self.arguments["C"])
        return dataclasses.replace(self, arguments=self.arguments | {"C": scratch})

    def output(self, returned: Any) -> Any:
        return self.arguments["C"]
