"""The one product: linear layers, matmuls and convs, in 8 bits or on compressed weights.

A row is one position of the result. Its operands are gathered from the input, tap after tap of
the kernel, so a conv needs no copy of its input. Offsets within a tile have 32 bits, and those of
rows 64.
"""

import triton
import triton.language as tl

from qfx.engines.triton.kernels.epilogue import await_inputs, channel_row, dot, finish
from qfx.engines.triton.kernels.windows import corner_of, reach
from qfx.ir.numbers.fused import WEIGHT_ZERO

_WEIGHT_ZERO = tl.constexpr(WEIGHT_ZERO)
_NIBBLES = tl.constexpr(
    """{ .reg .b32 a, b; prmt.b32 a, $4, 0, 0x4140; prmt.b32 b, $4, 0, 0x4342;
    lop3.b32 $0, a, 0x000F000F, 0x64006400, 0xEA; lop3.b32 $1, b, 0x000F000F, 0x64006400, 0xEA;
    lop3.b32 $2, a, 0x00F000F0, 0x54005400, 0xEA; lop3.b32 $3, b, 0x00F000F0, 0x54005400, 0xEA; }"""
)


@triton.jit
def _inputs(
    rows: tl.tensor,
    present: tl.tensor,
    corner: tl.tuple,
    start: tl.tensor,
    sizes: tl.tuple,
    C: tl.tensor,
    pitch: tl.tensor,
    zero_point: tl.tensor,
    F: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """(rows, depth), from `start` on."""
    k = tl.arange(0, T.depth)[None, :]
    if F.rank == 0:
        at, inside = rows + start + k, present
    elif F.inputs % T.depth == 0:
        pixels, inside = reach(corner, start // C, sizes, F)
        at = rows + (pixels * pitch + tl.multiple_of(start % C, T.depth)) + k
    else:
        pixels, inside = reach(corner, (start + k) // C, sizes, F)
        at, inside = rows + (pixels * pitch + (start + k) % C), inside
    if not F.depth or F.depth % T.depth:
        inside &= start + k < F.taps * C
    fills: tl.constexpr = F.shifted and (F.padded or F.asymmetric or F.computed)
    return tl.load(at, inside & present, zero_point if fills else 0.0)


@triton.jit
def _nibbles(pairs: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """1,024 plus each low nibble, and 64 plus each high one. In float16 that is no conversion."""
    if F.gpu.nvidia:
        low, high = tl.inline_asm_elementwise(
            _NIBBLES, "=r,=r,=r,=r,r", [pairs], (tl.float16, tl.float16), True, 4
        )
    else:
        low = (pairs.to(tl.int16) & 0x0F | 0x6400).to(tl.float16, bitcast=True)
        high = (pairs.to(tl.int16) & 0xF0 | 0x5400).to(tl.float16, bitcast=True)
    return low, high


@triton.jit
def _spread(x: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    wide = x[:, :, None].broadcast_to(x.shape[0], x.shape[1], TIMES)
    return wide.reshape(x.shape[0], x.shape[1] * TIMES)


@triton.jit
def load_weights(
    w: tl.tensor,
    blocks: tl.tensor,
    column: tl.tensor,
    present: tl.tensor,
    start: tl.tensor,
    K: tl.tensor,
    dtype: tl.constexpr,
    F: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """(columns, depth), in the type of the inputs."""
    EACH: tl.constexpr = 2 if F.block else 1
    k = start // EACH + tl.arange(0, T.depth // EACH)[None, :]
    at = w + column[:, None].to(tl.int64) * (K // EACH) + k
    whole: tl.constexpr = F.depth > 0 and F.depth % T.depth == 0
    values = tl.load(at, present if whole else present & (k < K // EACH), 0.0)
    if F.block:
        SIZE: tl.constexpr = min(F.block, T.depth)
        block = tl.minimum(start // F.block + tl.arange(0, T.depth // SIZE), K // F.block - 1)
        at = blocks + column[:, None] * (K // F.block) + block[None, :]
        scale, zero_point = tl.load(at, present), tl.load(at + F.columns * (K // F.block), present)
        scale, zero_point = _spread(scale.to(dtype), SIZE // 2), zero_point.to(tl.float16)
        low, high = _nibbles(values, F)
        low = (low - _spread(zero_point + 1024, SIZE // 2)).to(dtype) * scale
        high = (high - _spread(zero_point + 64, SIZE // 2)).to(dtype) * scale
        values = tl.interleave(low, high)
    elif values.dtype == tl.int8 and dtype != tl.int8:
        bits = values.to(tl.uint8, bitcast=True).to(tl.int16) ^ 0x6480
        values = bits.to(tl.float16, bitcast=True) - 1152
    return values.to(dtype)


@triton.jit
def _prefetch(w: tl.tensor, column: tl.tensor, wanted: tl.tensor, F: tl.constexpr) -> None:
    """Bring these columns' weights into the cache, while the last kernel still runs."""
    lines = tl.arange(0, triton.next_power_of_2((F.depth + 127) // 128))[None, :]
    if wanted:
        at = w + column[:, None].to(tl.int64) * F.depth + tl.minimum(lines * 128, F.depth - 1)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [at], tl.int32, False, 1)


@triton.jit
def _tile(
    tensors: tl.tuple,
    views: tl.tuple,
    index: tl.tensor,
    shape: tl.tuple,
    sizes: tl.tuple,
    counts: tl.tuple,
    zero_point: tl.tensor,
    numbers: tl.tuple,
    F: tl.constexpr,
    T: tl.constexpr,
) -> None:
    x, w, channels, blocks, residual, y = tensors
    M, G, N, C = shape
    across, down = (N + T.columns - 1) // T.columns, (M + T.rows - 1) // T.rows
    group, i, j = index // across % G, index // across // G, index % across
    if F.large:  # Neighbouring programs then share weights, which the cache cannot hold whole.
        i, j = tl.swizzle2d(i, j, down, across, 8)
    top, left = i * T.rows, j * T.columns
    m, n = tl.arange(0, T.rows)[:, None], left + tl.arange(0, T.columns)
    whole: tl.constexpr = F.outputs > 0 and F.outputs % T.columns == 0
    present, exists = top + m < M, (n[:, None] < N) | whole
    column = group * N + (n if whole else n % N)
    corner = corner_of(top + m, sizes, counts, 1, F)
    rows = x + corner[0] * (G * C) + group * C

    HALVES: tl.constexpr = 2 if F.gated else 1
    width, own = G * N // HALVES, left // HALVES + tl.arange(0, T.columns // HALVES)[None, :]
    first = tl.cast(top, tl.int64) * width + group * N // HALVES
    place, kept = m * width + own, present & (own < N // HALVES)
    if T.prefetch and F.gpu.nvidia:
        _prefetch(w, column, i == 0, F)
    if not T.persistent:
        await_inputs(F)
    early: tl.constexpr = not (T.described or T.persistent)  # It costs registers, to hide a wait.
    added = tl.load(residual + first + place, kept) if residual is not None and early else None

    given: tl.constexpr = x.dtype.element_ty
    dtype: tl.constexpr = tl.float32 if given == tl.bfloat16 and F.gpu.interpreted else given
    wide: tl.constexpr = tl.int32 if dtype == tl.int8 else tl.float32
    if T.rows == 1:
        sums = tl.zeros((T.columns, T.depth), wide)
    else:
        sums = tl.zeros((T.columns, T.rows) if T.swapped else (T.rows, T.columns), wide)
    row_sums, column_sums = tl.zeros((T.rows,), wide), tl.zeros((T.columns,), wide)
    for step in range((F.taps * C + T.depth - 1) // T.depth):
        start = step * T.depth
        if T.described:
            a, b = views[0].load([top, start]), views[1].load([left, start])
        else:
            a = _inputs(rows, present, corner, start, sizes, C, G * C, zero_point, F, T).to(dtype)
            b = load_weights(w, blocks, column, exists, start, F.taps * C, dtype, F, T)
        if T.rows == 1:
            sums += a.to(wide) * b.to(wide)
        else:
            sums = dot(b, a.T, sums, F) if T.swapped else dot(a, b.T, sums, F)
        if F.asymmetric:
            row_sums += tl.sum(a.to(wide) - zero_point, 1)
        if F.computed and F.shifted:
            column_sums += tl.sum(b.to(wide), 1)
    if T.rows == 1:
        sums = tl.sum(sums, 1)[None, :]
    elif T.swapped:
        sums = sums.T
    if F.computed and F.shifted:  # For a constant weight, the bias has this.
        sums -= column_sums[None, :] * zero_point
    if F.asymmetric:
        sums -= row_sums[:, None] * channel_row(channels, _WEIGHT_ZERO, column[None, :], F).to(wide)
    if residual is not None and not early:
        added = tl.load(residual + first + place, kept)
    result = finish(sums, channels, column[None, :], added, numbers, y.dtype.element_ty, F)
    tl.store(y + first + place, result, kept)


@triton.jit
def product(
    tensors: tl.tuple,
    x_view: tl.tensor,
    w_view: tl.tensor,
    M: tl.tensor,
    varying: tl.tuple,
    sizes: tl.tuple,
    counts: tl.tuple,
    zero_point: tl.tensor,
    numbers: tl.tuple,
    F: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """`M` rows. Each group has some outputs and inputs, which are `varying` unless `F` has them.

    `sizes` are the input's axes of space, and `counts` the result's. The views are TMA's.
    """
    if F.inputs:
        shape = (M, F.groups, F.outputs, F.inputs)
    else:  # The inputs come in sixteens.
        shape = (M, varying[0], varying[1], varying[2] * 16)
    views = (x_view, w_view)
    if T.persistent:
        await_inputs(F)
        tiles = tl.cdiv(M, T.rows) * tl.cdiv(F.outputs, T.columns)
        for index in tl.range(
            tl.program_id(0), tiles, tl.num_programs(0), flatten=T.described, num_stages=T.stages
        ):
            _tile(tensors, views, index, shape, sizes, counts, zero_point, numbers, F, T)
    else:
        _tile(tensors, views, tl.program_id(0), shape, sizes, counts, zero_point, numbers, F, T)
