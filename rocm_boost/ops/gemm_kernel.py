"""`x @ weight.T + bias` in portable Triton. `gemm.py` launches it.

A layer's shape and strides are compile-time constants, so the compiler knows every alignment and
the main loop needs no mask. The number of rows never selects a compiled variant.
"""

# Triton reads annotations as instructions to its compiler, so most arguments must have none.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl

from rocm_boost.ops.portable import dot, narrow


@triton.jit(do_not_specialize=["m"])
def gemm_kernel(
    x,
    weight,
    bias,
    out,
    m: tl.int64,
    N: tl.constexpr,
    K: tl.constexpr,
    W_ROW: tl.constexpr,
    W_COLUMN: tl.constexpr,
    WIDE: tl.constexpr,  # Even the offsets within one tile need 64 bits.
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
):
    # Programs go down a band of GROUP_M row blocks, then across, so that neighbours share operands.
    PER_BAND: tl.constexpr = GROUP_M * ((N + BLOCK_N - 1) // BLOCK_N)
    band_start = tl.program_id(0) // PER_BAND * GROUP_M
    place = tl.program_id(0) % PER_BAND
    height = tl.minimum(tl.cdiv(m, BLOCK_M).to(tl.int32) - band_start, GROUP_M)
    first_row = (band_start + place % height).to(tl.int64) * BLOCK_M
    first_column = (place // height).to(tl.int64) * BLOCK_N
    row_count = tl.minimum(m - first_row, BLOCK_M).to(tl.int32)
    column_count = tl.minimum(N - first_column, BLOCK_N).to(tl.int32)

    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    rows = tl.arange(0, BLOCK_M).to(INDEX)
    columns = tl.arange(0, BLOCK_N).to(INDEX)
    depths = tl.arange(0, BLOCK_K).to(INDEX)
    # Past an edge, read row 0 again in place of a mask. Those results are never stored.
    x_rows = tl.where(rows < row_count, rows, 0)
    w_rows = columns if N % BLOCK_N == 0 else tl.where(columns < column_count, columns, 0)
    x_offsets = x_rows[:, None] * K + depths[None, :]
    w_offsets = w_rows[None, :] * W_ROW + depths[:, None] * W_COLUMN
    x += first_row * K
    weight += first_column * W_ROW

    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for _ in range(K // BLOCK_K):
        total = dot(tl.load(x + x_offsets), tl.load(weight + w_offsets), total)
        x += BLOCK_K
        weight += BLOCK_K * W_COLUMN
    if K % BLOCK_K:
        inside = depths < K % BLOCK_K
        x_rest = tl.load(x + x_offsets, inside[None, :], other=0.0)
        w_rest = tl.load(weight + w_offsets, inside[:, None], other=0.0)
        total = dot(x_rest, w_rest, total)

    real_columns = first_column + columns < N
    if bias is not None:
        total += tl.load(bias + first_column + columns, real_columns).to(tl.float32)[None, :]
    out += first_row * N + first_column
    tl.store(
        out + (rows[:, None] * N + columns[None, :]),
        narrow(total, out.dtype.element_ty),
        (rows < row_count)[:, None] & real_columns[None, :],
    )
