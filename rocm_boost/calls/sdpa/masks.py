"""Tells an SDPA call's mask by its layout. Reading an entry would mean waiting for the GPU."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from rocm_boost.calls.sdpa.spec import MaskKind
from rocm_boost.calls.seeds import Seeds
from rocm_boost.ops.attention_mask_layout import ALIGNMENT, broadcast_strides, is_aligned

_HIDDEN_SHARE = 64
"""A seeded mask hides one key in so many, twice. More would flatter a kernel that skips them."""


def fits(mask: Tensor, query: Tensor, key: Tensor) -> bool:
    """Whether all of SDPA's backends take the mask, for a query and key of four dimensions."""
    scores = (*query.shape[:3], key.size(2))
    pairs = zip(mask.shape[::-1], scores[::-1], strict=False)
    return (
        2 <= mask.ndim <= 4
        and all(size in (1, whole) for size, whole in pairs)
        and mask.dtype in (torch.bool, torch.float32, query.dtype)
        and mask.device == query.device
    )


def kind_of(mask: Tensor) -> MaskKind:
    _, head, row, _ = broadcast_strides(mask)
    return MaskKind(mask.element_size(), bool(head), bool(row), not row or is_aligned(mask))


def seeded(seeds: Seeds, mask: Tensor, scores: Sequence[int]) -> Tensor:
    """A mask of the same kind for scores of this shape, with a hole and with padding at the end.

    Every row sees the first key: backends differ over a row that sees none.
    """
    pairs = zip(mask.shape, scores[4 - mask.ndim :], strict=True)
    shape = [1 if given == 1 else size for given, size in pairs]
    keys, kind = shape[-1], kind_of(mask)
    made = seeds.like(mask, shape)
    if kind_of(made).is_aligned != kind.is_aligned:
        stride = keys + -keys % ALIGNMENT + (not kind.is_aligned)
        made = seeds.like(mask, [*shape[:-1], stride])[..., :keys]

    clear, hidden = (True, False) if mask.dtype == torch.bool else (0.0, -torch.inf)
    if keys > 3 and made.stride(-1):
        if not kind.has_rows:
            made.fill_(clear)
        count = -(-keys // _HIDDEN_SHARE)
        made[..., 1 : 1 + count].fill_(hidden)
        made[..., -count:].fill_(hidden)
    made[..., :1].fill_(clear)
    return made
