"""Experts: each row of the result is a product by the one matrix that it chose."""

import triton
import triton.language as tl

from qfx.engines.triton.kernels.epilogue import await_inputs, channel_row, dot, finish
from qfx.engines.triton.kernels.product import load_weights
from qfx.ir.numbers.fused import WEIGHT_ZERO

_WEIGHT_ZERO = tl.constexpr(WEIGHT_ZERO)


@triton.jit
def experts(
    tensors: tl.tuple, M: tl.tensor, numbers: tl.tuple, F: tl.constexpr, T: tl.constexpr
) -> None:
    """A tile takes rows in the `order` of their experts, and so it meets only a few of those.

    There are `F.groups` experts, and each `F.sharing` rows have one input.
    """
    x, w, channels, blocks, chosen, order, y = tensors
    across = tl.cdiv(F.outputs, T.columns)
    m = tl.program_id(0) // across * T.rows + tl.arange(0, T.rows)
    n = tl.program_id(0) % across * T.columns + tl.arange(0, T.columns)
    exists, k = n[:, None] < F.outputs, tl.arange(0, T.depth)[None, :]
    given: tl.constexpr = x.dtype.element_ty
    dtype: tl.constexpr = tl.float32 if given == tl.bfloat16 and F.gpu.interpreted else given
    await_inputs(F)
    row = tl.load(order + m, m < M, 0)[:, None]
    own = tl.load(chosen + row, m[:, None] < M, F.groups).to(tl.int32)
    expert = tl.min(tl.where(own < 0, F.groups, own))
    while expert < F.groups:
        column, present = expert * F.outputs + n % F.outputs, own == expert
        sums = tl.zeros((T.columns, T.depth) if T.rows == 1 else (T.rows, T.columns), tl.float32)
        row_sums = tl.zeros((T.rows,), tl.float32)
        for start in range(0, F.inputs, T.depth):
            at = x + row // F.sharing * F.inputs + start + k
            a = tl.load(at, present & (start + k < F.inputs), 0.0).to(dtype)
            b = load_weights(w, blocks, column, exists, start, F.inputs, dtype, F, T)
            if T.rows == 1:
                sums += a.to(tl.float32) * b.to(tl.float32)
            else:
                sums = dot(a, b.T, sums, F)
            if F.asymmetric:
                row_sums += tl.sum(a.to(tl.float32), 1)
        total = tl.sum(sums, 1)[None, :] if T.rows == 1 else sums
        if F.asymmetric:
            total -= row_sums[:, None] * channel_row(channels, _WEIGHT_ZERO, column[None, :], F)
        result = finish(total, channels, column[None, :], None, numbers, y.dtype.element_ty, F)
        tl.store(y + row * F.outputs + n[None, :], result, present & (n[None, :] < F.outputs))
        expert = tl.min(tl.where(own > expert, own, F.groups))
