"""A conv with one input and one output in each group, or with no weight a max pool.

Each value stands for one channel of a run of neighbouring results, so that the inputs which their
windows share are loaded and converted once.
"""

import triton
import triton.language as tl

from qfx.engines.triton.kernels.epilogue import as_float, await_inputs, finish
from qfx.engines.triton.kernels.windows import corner_of, is_inside, reach


@triton.jit
def depthwise(
    tensors: tl.tuple,
    M: tl.tensor,
    sizes: tl.tuple,
    counts: tl.tuple,
    length: tl.tensor,
    zero_point: tl.tensor,
    numbers: tl.tuple,
    F: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """`M` runs of `T.rows` results. The last of `counts` is of runs, in a line of this `length`.

    The weight is (taps, channels), in float32. A pool's zero point must be the lowest value.
    """
    x, w, channels, _, residual, y = tensors
    C: tl.constexpr = F.groups
    WIDTH: tl.constexpr = F.kernel[F.rank - 1]
    STRIDE: tl.constexpr = F.stride[F.rank - 1]
    DILATION: tl.constexpr = F.dilation[F.rank - 1]
    SHARED: tl.constexpr = DILATION == 1 and STRIDE <= WIDTH
    APART: tl.constexpr = STRIDE if SHARED else WIDTH  # In `line`, between two results' inputs.
    index = tl.program_id(0) * T.columns + tl.arange(0, T.columns)
    run, c = index // C, index % C
    corner = corner_of(tl.minimum(run, M - 1), sizes, counts, T.rows, F)
    pixel = x + corner[0] * C + c
    totals = ()
    for _ in tl.static_range(T.rows):
        totals += (tl.zeros((T.columns,), tl.float32),)
    await_inputs(F)
    for tap in tl.range(0, F.taps, WIDTH, num_stages=1, loop_unroll_factor=T.depth):
        # `reach` would test the last axis for the run's first result alone.
        pixels, in_line = reach(corner[:-1] + (corner[0].to(tl.int32) * 0,), tap, sizes, F)  # noqa: RUF005
        line = ()
        for i in tl.static_range((T.rows - 1) * APART + WIDTH):
            step = i if SHARED else i // WIDTH * STRIDE + i % WIDTH * DILATION
            inside = in_line & is_inside(corner[F.rank] + step, sizes[F.rank - 1])
            outside = zero_point if F.shifted else 0.0  # Triton garbles a negative constant.
            line += (as_float(tl.load(pixel + (pixels + step) * C, inside, outside), zero_point),)
        for j in tl.static_range(WIDTH):
            weight = None if w is None else tl.load(w + (tap + j) * C + c)
            updated = ()
            for i in tl.static_range(T.rows):
                old, value = totals[i], line[i * APART + j]
                updated += (tl.maximum(old, value) if w is None else old + value * weight,)
            totals = updated
    along = run % counts[F.rank - 1] * T.rows
    first = ((run // counts[F.rank - 1]).to(tl.int64) * length + along) * C + c
    for i in tl.static_range(T.rows):
        kept = (run < M) & (along + i < length)
        added = None if residual is None else tl.load(residual + first + i * C, kept)
        result = finish(totals[i], channels, c, added, numbers, y.dtype.element_ty, F)
        tl.store(y + first + i * C, result, kept)
