"""A 3-D convolution as an implicit GEMM, in portable Triton. `conv.py` launches it.

One program takes a run of positions in one output frame, and a block of output channels. Sizes and
channel counts never select a compiled variant, because a VAE has many.

A row of the input is read where it lies, so a tap one column along could not use vector loads.
With FOLDED, the three taps of a row therefore multiply the same loaded tile, each into sums of its
own, and the sums are shifted and added at the end. Neighbouring programs overlap for that.
"""

# Triton reads annotations as instructions to its compiler, so most arguments must have none.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import triton
import triton.language as tl

from rocm_boost.ops.portable import INTERPRETED, dot, narrow

_SIZES = (
    *("channels", "frames", "height", "width", "front"),
    *("out_channels", "out_frames", "out_height", "out_width"),
    *("x_batch", "x_channel", "x_frame", "x_row", "x_column"),
)
_BEFORE_TRITON_3_7 = tl.constexpr(triton.__version__.startswith(("3.5.", "3.6.")))


@tl.core.builtin
def _is_for_amd(_semantic=None):
    """`tl.target_info` would tell the GPU that is present, not the one that is compiled for."""
    return tl.constexpr(_semantic.builder.options.backend_name == "hip")


@triton.jit
def _load_from_safe_addresses(x, places, is_inside, depths, channels, x_channel):
    """A tile without vectors, in few registers: no mask, and no offsets kept from step to step."""
    steps = tl.minimum(depths, channels - 1) * x_channel
    values = tl.load(x + (tl.where(is_inside, places, 0)[None, :] + steps[:, None]))
    return tl.trans(tl.where(is_inside[None, :] & (depths < channels)[:, None], values, 0.0))


@triton.jit
def _leading_bits(x):
    """float32 cut to bfloat16, and what is left. Most AMD GPUs would round in software."""
    bits = x.to(tl.uint32, bitcast=True)
    rest = x - (bits & 0xFFFF0000).to(tl.float32, bitcast=True)
    return (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True), rest


@triton.jit
def _multiply(x, x_low, weight, offsets, total, SPLIT: tl.constexpr, TAP: tl.constexpr):
    w = tl.load(weight + offsets)
    if SPLIT:
        total = dot(x_low, w, total)
        total = dot(x, tl.load(weight + TAP // 2 + offsets), total)
    if w.dtype == tl.float32:
        total = tl.dot(x, w, total, input_precision="ieee")
    else:
        total = dot(x, w, total)
    return total


@triton.jit
def _shifted(sums, by: tl.constexpr):
    """Column i of the result is column i + by, wherever there is one."""
    N: tl.constexpr = sums.shape[0]
    M: tl.constexpr = sums.shape[1]
    if by == 0:
        result = sums
    elif M <= 32:
        result = tl.gather(
            sums, tl.broadcast_to((tl.arange(0, M) + by)[None, :] & (M - 1), N, M), 1
        )
    else:  # A gather takes a shuffle for every 32 columns, and moving halves about takes none.
        even, odd = tl.split(tl.reshape(sums, N, M // 2, 2))
        if by % 2:
            pairs = tl.join(_shifted(odd, (by - 1) // 2), _shifted(even, (by + 1) // 2))
        else:
            pairs = tl.join(_shifted(even, by // 2), _shifted(odd, by // 2))
        result = tl.reshape(pairs, N, M)
    return result


@triton.jit
def _tap(sums, by: tl.constexpr, columns, width):
    is_inside = (columns + by >= 0) & (columns + by < width)
    return tl.where(is_inside[None, :], _shifted(tl.trans(sums), by), 0.0)


@triton.jit(do_not_specialize=_SIZES)
def conv_kernel(
    x,
    weight,
    bias,
    out,
    channels,
    frames,
    height,
    width,
    front,
    out_channels,
    out_frames,
    out_height,
    out_width,
    x_batch: tl.int64,
    x_channel: tl.int64,
    x_frame: tl.int64,
    x_row: tl.int64,
    x_column: tl.int64,
    KERNEL: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    DILATION: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    OUT_CHANNELS_LAST: tl.constexpr,
    ALIGN: tl.constexpr,  # The innermost size and the other strides are in units of this.
    FOLDED: tl.constexpr,
    OVERLAP: tl.constexpr,
    SPLIT: tl.constexpr,  # float32 as three bfloat16 products.
    WIDE: tl.constexpr,  # Even the offsets within one tile need 64 bits.
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    RUN: tl.constexpr = 1 if CHANNELS_LAST else ALIGN  # Columns that one load covers.
    width *= RUN
    channels *= ALIGN // RUN
    x_row = x_row.to(INDEX) * ALIGN
    x_channel = 1 if CHANNELS_LAST else x_channel.to(INDEX) * ALIGN
    x_column = 1 if RUN > 1 else x_column.to(INDEX) * ALIGN
    # Positions count along the input's rows where its columns are loaded whole.
    row_length = width if FOLDED or RUN > 1 else out_width

    # Neighbouring programs read the same input: they differ in channels, then in frame.
    n_blocks, k_blocks = tl.cdiv(out_channels, BLOCK_N), tl.cdiv(channels, BLOCK_K)
    m_blocks = tl.cdiv(out_height * row_length + (OVERLAP if PADDING[2] else 0), BLOCK_M - OVERLAP)
    n_block, rest = tl.program_id(0) % n_blocks, tl.program_id(0) // n_blocks
    frame, rest = rest % out_frames, rest // out_frames
    m_block, batch = rest % m_blocks, (rest // m_blocks).to(tl.int64)

    lanes = tl.arange(0, BLOCK_M)
    start = m_block * (BLOCK_M - OVERLAP) - (OVERLAP if PADDING[2] else 0)
    # Worked out by runs, so that the compiler can see which loads are vectors.
    runs = tl.maximum(start // RUN + lanes // RUN, 0)
    out_rows = runs // (row_length // RUN)
    columns = runs % (row_length // RUN) * RUN + lanes % RUN
    x_rows = out_rows * STRIDE[1] - PADDING[1]
    x_columns = columns if FOLDED else columns * STRIDE[2] - PADDING[2]
    places = x_rows.to(INDEX) * x_row + x_columns.to(INDEX) * x_column
    depths = tl.arange(0, BLOCK_K)
    # The compiler lays a tile out along its vectors, or without any along its last dimension.
    BY_POSITION: tl.constexpr = CHANNELS_LAST or RUN > 1
    if BY_POSITION:
        x_offsets = places[:, None] + depths.to(INDEX)[None, :] * x_channel
    else:
        x_offsets = places[None, :] + depths.to(INDEX)[:, None] * x_channel
    # These would spill on RDNA. Elsewhere masked loads take fewer instructions.
    IS_CRAMPED: tl.constexpr = ALIGN == 1 and (CHANNELS_LAST or _BEFORE_TRITON_3_7)
    UNMASKED: tl.constexpr = IS_CRAMPED and not INTERPRETED and _is_for_amd()
    w_offsets = tl.arange(0, BLOCK_N)[None, :] * BLOCK_K + depths[:, None]

    # Frames that are only padding are skipped.
    first_frame = frame * STRIDE[0] - front
    first_tap = tl.cdiv(tl.maximum(-first_frame, 0), DILATION[0])
    end_tap = tl.minimum(tl.cdiv(tl.maximum(frames - first_frame, 0), DILATION[0]), KERNEL[0])
    ROW_STEPS: tl.constexpr = 1 if FOLDED else KERNEL[2]
    STEPS: tl.constexpr = KERNEL[1] * ROW_STEPS
    TAP: tl.constexpr = BLOCK_N * BLOCK_K * (2 if SPLIT else 1)
    STEP: tl.constexpr = TAP * (3 if FOLDED else 1)
    x += batch * x_batch * ALIGN
    weight += n_block.to(tl.int64) * k_blocks * (KERNEL[0] * STEPS * STEP)

    left = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    middle = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    right = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for step in range(first_tap * k_blocks * STEPS, end_tap * k_blocks * STEPS):
        tap, first_channel = step // STEPS // k_blocks, step // STEPS % k_blocks * BLOCK_K
        down = step % STEPS // ROW_STEPS * DILATION[1]
        along = step % ROW_STEPS * DILATION[2] if ROW_STEPS > 1 else 0
        corner = (first_frame + tap * DILATION[0]).to(tl.int64) * x_frame * ALIGN
        corner += first_channel.to(tl.int64) * x_channel
        tile = x + (corner + tl.cast(down, tl.int64) * x_row + along * x_column)
        is_inside = (x_rows + down >= 0) & (x_rows + down < height)
        if not FOLDED and PADDING[2]:
            is_inside &= (x_columns + along >= 0) & (x_columns + along < width)
        is_channel = depths < channels - first_channel
        if UNMASKED:
            moved, count = places + (down * x_row + along * x_column), channels - first_channel
            values = _load_from_safe_addresses(
                x + corner, moved, is_inside, depths, count, x_channel
            )
        elif BY_POSITION:
            values = tl.load(tile + x_offsets, is_inside[:, None] & is_channel[None, :], other=0.0)
        else:
            values = tl.load(tile + x_offsets, is_inside[None, :] & is_channel[:, None], other=0.0)
            values = tl.trans(values)
        low = values
        if SPLIT:
            values, remainder = _leading_bits(values)
            low, _ = _leading_bits(remainder)
        taps = weight + tl.cast(step, tl.int64) * STEP
        left = _multiply(values, low, taps, w_offsets, left, SPLIT, TAP)
        if FOLDED:
            middle = _multiply(values, low, taps + TAP, w_offsets, middle, SPLIT, TAP)
            right = _multiply(values, low, taps + 2 * TAP, w_offsets, right, SPLIT, TAP)

    is_stored = (out_rows < out_height) & (columns < out_width)
    if FOLDED:
        PAD: tl.constexpr = PADDING[2]
        GAP: tl.constexpr = DILATION[2]
        total = _tap(left, -PAD, columns, width)
        total += _tap(middle, GAP - PAD, columns, width)
        total += _tap(right, 2 * GAP - PAD, columns, width)
        is_stored &= (start + lanes >= 0) & (lanes >= PAD) & (lanes < PAD + BLOCK_M - OVERLAP)
    else:
        total = tl.trans(left)

    outputs = n_block * BLOCK_N + tl.arange(0, BLOCK_N)
    if bias is not None:
        total += tl.load(bias + outputs, outputs < out_channels).to(tl.float32)[:, None]
    result = narrow(total, out.dtype.element_ty)
    area = out_height.to(tl.int64) * out_width
    positions = frame * area + out_rows * out_width + columns
    out += batch * out_channels * out_frames * area
    if OUT_CHANNELS_LAST:
        out += positions[:, None] * out_channels + outputs[None, :]
        tl.store(out, tl.trans(result), is_stored[:, None] & (outputs < out_channels)[None, :])
    else:
        out += positions[None, :] + outputs[:, None] * (out_frames * area)
        tl.store(out, result, is_stored[None, :] & (outputs < out_channels)[:, None])
