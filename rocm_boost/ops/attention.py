"""Fused forward attention for dense and packed batches, in memory linear in the token count."""

from __future__ import annotations

import math
from functools import cache

import torch
from torch import Tensor

from rocm_boost.hardware.devices import kernel_target
from rocm_boost.ops.attention_checks import Spans, check_dense, check_packed
from rocm_boost.ops.attention_kernel import attention_kernel
from rocm_boost.ops.attention_mask_layout import ALIGNMENT, broadcast_strides, is_aligned
from rocm_boost.ops.attention_steps import Shape
from rocm_boost.ops.launch import Launch, LaunchCache, check_tile, tile_options
from rocm_boost.ops.tiles import AttentionTile, attention_tiles, split_head_dim

Window = tuple[int | None, int | None]

UNBOUNDED = 2**30  # Wider than any sequence, and still safe to add to a 32-bit position.
LOG2_E = math.log2(math.e)
_NO_SPANS = (None, None, None, None)
_launches = LaunchCache()


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window = (None, None),
    tile: AttentionTile | None = None,
) -> Tensor:
    """Like torch's `scaled_dot_product_attention`, on `[batch, heads, tokens, head_dim]`.

    Key and value may have fewer heads than the query. `mask` broadcasts to `[batch, heads, queries,
    keys]`, and is either True where a key is seen, or added to the scaled scores. With
    `window=(left, right)`, query i sees keys i - left to i + right, where None is unbounded. A
    query that sees no key gives zeros. Nothing waits for the GPU.
    """
    left, right = band(causal, window)
    if torch.compiler.is_compiling():
        check_dense(query, key, value, mask)
        result: Tensor = _dense_op(query, key, value, scale, left, right, _as_list(tile), mask)
        return result
    return _dense(query, key, value, scale, left, right, tile, mask)


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    lengths: Tensor,
    max_length: int,
    *,
    out: Tensor | None = None,
    key_starts: Tensor | None = None,
    key_lengths: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: Window = (None, None),
    tile: AttentionTile | None = None,
) -> Tensor:
    """`attention` within each sequence of a packed `[tokens, heads, head_dim]` batch.

    Sequence i is the `lengths[i]` rows from `starts[i]`, and so are its keys unless `key_starts`
    and `key_lengths` say otherwise. `max_length` is an upper bound on `lengths`. Rows outside every
    sequence keep what `out` held, or are zero without it. Nothing waits for the GPU.
    """
    if key_starts is None and key_lengths is None:
        key_starts, key_lengths = starts, lengths
    elif key_starts is None or key_lengths is None:
        raise ValueError("key_starts and key_lengths must be given together")
    if out is None:
        out = torch.zeros_like(query)
    spans, (left, right) = (starts, lengths, key_starts, key_lengths), band(causal, window)
    if torch.compiler.is_compiling():
        check_packed(query, key, value, out, spans, max_length)
        _packed_op(query, key, value, out, *spans, max_length, scale, left, right, _as_list(tile))
    else:
        _run(query, key, value, out, spans, max_length, scale, left, right, tile)
    return out


def plan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    spans: Spans | None,
    max_length: int,
    scale: float,
    left: int,
    right: int,
    tile: AttentionTile,
    target: str,
    mask: Tensor | None = None,
) -> Launch:
    """The launch for checked tensors whose last stride is 1, and a positive scale."""
    heads = query.shape[1]
    shape, narrow, options = _configure(query.shape[-1], tile, target)
    strides: list[int] = []
    if spans is None:
        batch, queries, keys = query.shape[0], query.shape[2], key.shape[2]
        for tensor in (query, key, value, out):
            strides += tensor.stride()[:3]
    else:
        batch, queries, keys = spans[1].shape[0], query.shape[0], key.shape[0]
        for tensor in (query, key, value, out):
            row, head, _ = tensor.stride()
            strides += (0, head, row)
    # A lone row's stride is arbitrary, and must not select another compiled variant.
    if queries == 1:
        strides[2] = strides[11] = 0
    if keys == 1:
        strides[5] = strides[8] = 0
    align = math.gcd(8, shape.dim, *strides)
    is_banded = min(left, right) < UNBOUNDED
    mask_strides = (0, 0, 0, 0) if mask is None else broadcast_strides(mask)
    if mask is not None:
        shape, narrow = (_with_mask(each, mask, is_banded) for each in (shape, narrow))
    widest = max(*strides[2::3], mask_strides[2])
    wide = widest * max(shape.block_m, shape.block_n) >= 2**30
    blocks = -(-min(max_length, queries) // shape.block_m)
    args = (
        *(query, key, value, out),
        *(spans or _NO_SPANS),
        mask,
        *[stride // align for stride in strides],
        *[stride // shape.mask_align for stride in mask_strides[:3]],
        mask_strides[3],
        *(queries, keys, blocks, heads, heads // key.shape[1], left, right, scale * LOG2_E),
        *(align, wide, is_banded, shape, narrow),
    )
    return Launch(attention_kernel, batch * heads * blocks, args, options)


def _is_row_mask(mask: Tensor, is_banded: bool) -> bool:
    """Within a band, a mask of keys is read like one with a row for each query."""
    return is_banded or bool(broadcast_strides(mask)[2])


def _with_mask(shape: Shape, mask: Tensor, is_banded: bool) -> Shape:
    _, _, row, key = broadcast_strides(mask)
    return shape._replace(
        row_mask=_is_row_mask(mask, is_banded),
        additive=mask.dtype != torch.bool,
        dense_mask=key == 1,
        mask_align=ALIGNMENT if row and is_aligned(mask) else 1,
    )


@cache
def _configure(
    head_dim: int, tile: AttentionTile, target: str
) -> tuple[Shape, Shape, dict[str, int]]:
    block_m, block_n, warps, stages, waves_per_eu = tile
    check_tile(tile, (block_m, block_n), warps, stages)
    main, tail = split_head_dim(head_dim)

    def shape(keys: int) -> Shape:
        return Shape(head_dim, main, tail, block_m, keys, pair_from(target, warps, keys))

    options = tile_options(target, warps, safe_stages(target, stages, tail), waves_per_eu)
    return shape(block_n), shape(max(block_n // 2, 16)), options


def pair_from(target: str, warps: int, keys: int) -> int:
    """Pairing needs two elements of both rows for each of a warp's 32 threads."""
    return 4 * 32 * warps // keys if target.startswith("RDNA") else UNBOUNDED


def safe_stages(target: str, stages: int, tail: int) -> int:
    """With one stage, main and tail tiles share buffers on NVIDIA: see the kernel's `_score`."""
    return max(stages, 2) if tail and target == "NVIDIA" else stages


def _run(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    spans: Spans | None,
    max_length: int,
    scale: float | None,
    left: int,
    right: int,
    tile: AttentionTile | None,
    mask: Tensor | None = None,
) -> None:
    if scale is not None:
        scale = float(scale)  # SDPA also takes a tensor or a NumPy number, and Triton does not.
    tensors = (query, key, value, out, *(spans or _NO_SPANS), mask)
    settings = (max_length, scale, left, right, tile)
    if _launches.repeat(settings, tensors):
        return
    if spans is None:
        check_dense(query, key, value, mask)
        max_length = query.shape[2]
    else:
        check_packed(query, key, value, out, spans, max_length)
    head_dim, device_index = query.shape[-1], query.get_device()
    if scale is None:
        scale = head_dim**-0.5
    elif not math.isfinite(scale):
        raise ValueError(f"scale must be finite, not {scale}")
    elif scale <= 0:  # The kernel finds a row's largest score before it scales them.
        query, scale = (-query, -scale) if scale else (query * 0, 1.0)
    target = kernel_target(device_index)
    if tile is None:
        ragged = spans is not None and spans[1].shape[0] > 1
        tile = attention_tiles(
            target,
            head_dim,
            causal=right == 0,
            ragged=ragged,
            fp16=query.dtype == torch.float16,
            row_mask=mask is not None and _is_row_mask(mask, min(left, right) < UNBOUNDED),
        )[0]
    if spans is not None:
        a, b, c, d = spans
        spans = a.contiguous(), b.contiguous(), c.contiguous(), d.contiguous()

    query, key, value, result = map(with_dense_rows, (query, key, value, out))
    launch = plan(
        query, key, value, result, spans, max_length, scale, left, right, tile, target, mask
    )
    if launch.programs:
        _launches.run([launch], settings, tensors)
    if result is not out:
        out.copy_(result)


def with_dense_rows(tensor: Tensor) -> Tensor:
    # One copy costs less than gathering every key again for each block of queries.
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _dense(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
    left: int,
    right: int,
    tile: AttentionTile | None,
    mask: Tensor | None,
) -> Tensor:
    out = torch.empty_like(query)
    _run(query, key, value, out, None, 0, scale, left, right, tile, mask)
    return out


def band(causal: bool, window: Window) -> tuple[int, int]:
    """How many keys a query sees to its left and to its right."""
    if window == (None, None):
        return UNBOUNDED, 0 if causal else UNBOUNDED
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise ValueError(f"window must be a pair (left, right), not {window}")
    left, right = (UNBOUNDED if side is None else min(side, UNBOUNDED) for side in window)
    if left < 0 or right < 0:
        raise ValueError(f"window must hold None or sizes from 0, not {window}")
    return left, 0 if causal else right


# torch.compile sees the two calls as opaque operators. Eager calls skip their dispatch cost.


def _as_list(tile: AttentionTile | None) -> list[int] | None:
    return None if tile is None else list(tile)


@torch.library.custom_op("rocm_boost::fused_attention", mutates_args=())
def _dense_op(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
    left: int,
    right: int,
    tile: list[int] | None,
    mask: Tensor | None = None,
) -> Tensor:
    chosen = AttentionTile(*tile) if tile else None
    return _dense(query, key, value, scale, left, right, chosen, mask)


@_dense_op.register_fake
def _dense_shape(query: Tensor, *_: object) -> Tensor:
    return torch.empty_like(query)


@torch.library.custom_op("rocm_boost::fused_packed_attention", mutates_args=("out",))
def _packed_op(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    starts: Tensor,
    lengths: Tensor,
    key_starts: Tensor,
    key_lengths: Tensor,
    max_length: int,
    scale: float | None,
    left: int,
    right: int,
    tile: list[int] | None,
) -> None:
    spans = (starts, lengths, key_starts, key_lengths)
    chosen = AttentionTile(*tile) if tile else None
    _run(query, key, value, out, spans, max_length, scale, left, right, chosen)
