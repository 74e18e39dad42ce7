"""A layer norm with the next layer's smoothing and Q, and if need be its float result too."""

import triton
import triton.language as tl

from qfx.engines.triton.kernels.epilogue import affine, await_inputs, finish


@triton.jit
def norm(
    tensors: tl.tuple,
    M: tl.tensor,
    eps: tl.tensor,
    numbers: tl.tuple,
    F: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """`M` rows. If there are `others`, they are the channels of a second result, in float."""
    x, channels, others, y = tensors[0], tensors[1], tensors[2], tensors[3]
    top = tl.program_id(0) * T.rows
    m, n = tl.arange(0, T.rows)[:, None], tl.arange(0, T.columns)[None, :]
    first, place = top.to(tl.int64) * F.columns, m * F.columns + n
    kept = (top + m < M) & (n < F.columns)
    await_inputs(F)
    v = tl.load(x + first + place, kept, 0.0).to(tl.float32)
    v = tl.where(n < F.columns, v - tl.sum(v, 1, keep_dims=True) * (1 / F.columns), 0.0)
    v *= tl.rsqrt(tl.sum(v * v, 1, keep_dims=True) * (1 / F.columns) + eps)
    n %= F.columns
    tl.store(y + first + place, finish(v, channels, n, None, numbers, y.dtype.element_ty, F), kept)
    if others is not None:
        tl.store(tensors[4] + first + place, affine(v, others, n, F), kept)
