"""Our own Triton attention in place of the hosts' kernels and of SDPA."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rocm_boost.calls.launch.call import Launch
from rocm_boost.calls.launch.specs import PackedPrefillSpec
from rocm_boost.calls.sdpa.spec import BACKEND_CHOSEN, UNSUPPORTED_MASK, SdpaSpec
from rocm_boost.dispatch.patch import Example, Implementation, Objection, Patch, Values
from rocm_boost.hardware import devices
from rocm_boost.ops.tiles import AttentionTile, attention_tiles, split_head_dim
from rocm_boost.patches._common import (
    STAGES,
    WARPS,
    WAVES_PER_EU,
    block,
    no_triton,
    not_half,
    off_without_triton,
    too_large,
)
from rocm_boost.state import process
from rocm_boost.tuning import toolchain
from rocm_boost.tuning.trial_call import Runner

if TYPE_CHECKING:
    from rocm_boost.calls.sdpa.call import SdpaCall
_NAME = "attention-kernel"
_PACKED_ARGUMENTS = ("Q", "K", "V", "Out", "B_Start_Loc", "B_Seqlen", "sm_scale")


def _guard(spec: SdpaSpec | PackedPrefillSpec) -> str | None:
    if not 16 <= spec.head_dim <= 256:
        return "the head dim is not from 16 to 256"
    return spec.unsupported or not_half(spec.dtype) or no_triton(spec.device)


def _guard_sdpa(spec: SdpaSpec) -> str | None:
    if spec.unsupported_mask or (spec.masked and spec.causal):
        return UNSUPPORTED_MASK
    if spec.recorded:
        return "a dispatch mode would not see it"
    if spec.backend_is_chosen and _NAME not in process.settings.enabled:
        return BACKEND_CHOSEN
    return _guard(spec)


def _candidates(spec: SdpaSpec | PackedPrefillSpec) -> list[Values]:
    ragged = isinstance(spec, PackedPrefillSpec) and spec.sequences > 1
    target = devices.kernel_target(spec.device.index)
    mask = spec.mask if isinstance(spec, SdpaSpec) else None
    tiles = attention_tiles(
        target,
        spec.head_dim,
        causal=spec.causal,
        ragged=ragged,
        fp16=spec.dtype == "float16",
        row_mask=mask is not None and mask.has_rows,
        arch=spec.device.arch,
    )
    return [tile._asdict() for tile in tiles]


def _tile(values: Values) -> AttentionTile:
    return AttentionTile(**{name: int(value) for name, value in values.items()})


def _fits(spec: SdpaSpec | PackedPrefillSpec, values: Values) -> Objection:
    if values in _candidates(spec):  # The tests compile these for their cards.
        return None
    tile = _tile(values)
    widest, _ = split_head_dim(spec.head_dim)  # The operands take turns in shared memory.
    return too_large(spec.device, max(tile.block_m, tile.block_n) * widest)


def _prepare_sdpa(spec: SdpaSpec, values: Values) -> Runner:
    toolchain.require()
    from rocm_boost.ops.attention import attention

    tile = _tile(values)

    def run(call: SdpaCall) -> Any:
        return attention(
            *call.inputs(), mask=call.mask, causal=spec.causal, scale=call.scale, tile=tile
        )

    return run


def _prepare_packed(spec: PackedPrefillSpec, values: Values) -> Runner:
    toolchain.require()
    from rocm_boost.ops.attention import packed_attention

    tile = _tile(values)

    def run(launch: Launch) -> Any:
        query, key, value, out, starts, lengths, scale = launch.pick(_PACKED_ARGUMENTS)
        if query.requires_grad or key.requires_grad or value.requires_grad or out.requires_grad:
            # The hosts' kernels take tensors that want gradients, and give none.
            query, key, value, out = (tensor.detach() for tensor in (query, key, value, out))
        if starts.numel() > spec.sequences + 1:  # It is part of a longer buffer.
            starts = starts[: spec.sequences]
        window: tuple[int | None, int | None] = (None, None)
        if spec.windowed:  # The hosts write "no bound" as 0.
            left, right = launch["SLIDING_WINDOW_Q"], launch["SLIDING_WINDOW_K"]
            window = (left if left > 0 else None, right if right > 0 else None)
        packed_attention(
            query,
            key,
            value,
            starts,
            lengths,
            spec.longest,
            out=out,
            causal=spec.causal,
            scale=scale * spec.scale_factor,
            window=window,
            tile=tile,
        )

    return run


def _guard_packed(spec: PackedPrefillSpec) -> str | None:
    return spec.needs_hosts_kernel or _guard(spec)


def _encoder(title: str, head_dim: int, **shape: Any) -> Example:
    shape = {"lengths": [3520], "heads": 16, "head_dim": head_dim, **shape}
    small = {"lengths": [130, 70][: len(shape["lengths"])], "heads": 2}
    return Example(
        f"vLLM encoder, {title}head dim {head_dim}", "vllm:encoder_prefill", shape, small
    )


def _sdpa(head_dim: int, tokens: int = 3520, heads: int = 16) -> Example:
    return Example(
        f"Diffusers, {tokens:,} tokens, head dim {head_dim}",
        "diffusers:attention",
        {"tokens": tokens, "heads": heads, "head_dim": head_dim},
        small={"tokens": 130, "heads": 2},
    )


def _masked(model: str, tokens: int, padding: tuple[int, int], **options: Any) -> Example:
    return Example(
        f"{model}'s mask, {tokens:,} tokens",
        "diffusers:masked_attention",
        {"tokens": tokens, "padding": padding, "heads": 24, "head_dim": 128, **options},
        small={"tokens": 72, "padding": (10, 30), "heads": 1},
    )


_RAGGED = [16 + 496 * (number * 37 % 64) // 63 for number in range(64)]
"""64 lengths, spread evenly from 16 to 512 and shuffled."""

PATCH = Patch(
    _NAME,
    "Runs attention on our own Triton kernel",
    (
        Implementation(
            PackedPrefillSpec,
            _guard_packed,
            _candidates,
            _prepare_packed,
            fits=_fits,
            predict=off_without_triton,
        ),
        Implementation(
            SdpaSpec,
            _guard_sdpa,
            _candidates,
            _prepare_sdpa,
            fits=_fits,
            predict=off_without_triton,
        ),
    ),
    parameters=(
        block("block_m", "queries in a tile"),
        block("block_n", "keys in a tile"),
        WARPS,
        STAGES,
        WAVES_PER_EU,
    ),
    examples=(
        *(_encoder("", head_dim) for head_dim in (64, 72, 80, 128)),
        *(_encoder("causal, ", head_dim, causal=True) for head_dim in (64, 128)),
        *(_encoder("ragged, ", head_dim, lengths=_RAGGED) for head_dim in (64, 128)),
        *(_sdpa(head_dim) for head_dim in (64, 72, 80, 128)),
        _sdpa(128, tokens=9216, heads=32),
        _masked("HunyuanVideo", 4936, (4720, 4936)),
        _masked("Chroma", 4608, (40, 512), as_chroma=True),
        Example(
            "SGLang vision, head dim 80",
            "sglang:vision_prefill",
            {"lengths": [3520], "heads": 16, "head_dim": 80},
            small={"lengths": [130], "heads": 2},
        ),
    ),
    own_kernel=True,
    linear_memory=True,
)
