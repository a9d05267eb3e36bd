"""Rotary embedding's inputs, and its answer by complex numbers in float64."""

import torch


def random_call(shape, form, token_dim, dtype, device="cpu", batched=False):
    """The input, its table or pair of tables, and the answer.

    A real table's two entries for a pair differ, so that a kernel cannot take one for the other.
    """
    generator = torch.Generator().manual_seed(0)
    rows = (*shape[:1] * batched, shape[token_dim], shape[3] // (2 if form == "complex" else 1))
    x = torch.randn(shape, generator=generator).to(device, dtype)
    cos, sin = torch.rand(2, *rows, generator=generator).mul(2).sub(1).to(device)
    tables = torch.complex(cos, sin) if form == "complex" else (cos, sin)
    return x, tables, exact(x, tables, token_dim, form == "halves")


def exact(x, tables, token_dim, halves):
    def spread(table):
        return table.to(x.device).unsqueeze(-1 - token_dim)

    half = x.size(3) // 2
    a, b = (slice(half), slice(half, None)) if halves else (slice(0, None, 2), slice(1, None, 2))
    points = torch.complex(x[..., a].double(), x[..., b].double())
    if isinstance(tables, torch.Tensor):
        first = second = spread(tables).cdouble()
    else:
        turns = torch.complex(*(spread(table).double() for table in tables))
        first, second = turns[..., a], turns[..., b]
    answer = torch.empty(x.shape, dtype=torch.float64, device=x.device)
    answer[..., a], answer[..., b] = (points * first).real, (points * second).imag
    return answer
