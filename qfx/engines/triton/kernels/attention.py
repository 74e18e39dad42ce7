"""Attention in one pass over the keys, with the next layer's smoothing and Q."""

import triton
import triton.language as tl

from qfx.engines.triton.kernels.epilogue import await_inputs, dot, finish

_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(-1e38)


@triton.jit
def _rows(
    head: tl.tensor,
    step: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """A head's vectors at some positions, in a power of two. Any from `end` on are zeros."""
    i, d = (
        tl.arange(0, COUNT)[:, None],
        tl.arange(0, max(triton.next_power_of_2(SIZE), 16))[None, :],
    )
    kept = (d < SIZE) if end is None else (d < SIZE) & (first + i < end)
    return tl.load(head + tl.cast(first, tl.int64) * step + (i * step + d), kept, 0.0)


@triton.jit
def _attend(
    state: tl.tuple,
    query: tl.tensor,
    m: tl.tensor,
    sources: tl.tuple,
    steps: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    KEYS: tl.constexpr,
    EDGE: tl.constexpr,
    F: tl.constexpr,
) -> tl.tuple:
    """Take in the keys from `start` to `end`. At an `EDGE`, some of each block are left out."""
    peak, total, sums = state
    k, v, mask = sources
    for first in range(start, end, KEYS):
        n = first + tl.arange(0, KEYS)
        key = _rows(k, steps[0], first, end if EDGE else None, KEYS, F.inputs)
        scores = dot(query, key.T, tl.zeros((query.shape[0], KEYS), tl.float32), F)
        factor = scale * _LOG2_E
        if mask is not None:
            given = tl.load(mask + n * steps[2], n < end, 0)[None, :]
            if given.dtype.is_floating():  # The lowest float would become -inf in base 2.
                given = given.to(tl.float32)
                given = tl.where(given == -float("inf"), given, tl.maximum(given, _LOWEST))
                scores, factor = scores * factor + given * _LOG2_E, 1.0
            else:
                scores = tl.where(given != 0, scores, -float("inf"))
        if EDGE:
            seen = (n[None, :] < end) & (n[None, :] <= m[:, None]) if F.causal else n[None, :] < end
            scores = tl.where(seen, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * factor)
        weights, decay = tl.exp2(scores * factor - higher[:, None]), tl.exp2(peak - higher)
        value = _rows(v, steps[1], first, end if EDGE else None, KEYS, F.outputs)
        sums = dot(weights.to(value.dtype), value, sums * decay[:, None], F)
        peak, total = higher, total * decay + tl.sum(weights, 1)
    return peak, total, sums


@triton.jit
def attention(
    tensors: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    mask_strides: tl.tuple,
    scale: tl.tensor,
    numbers: tl.tuple,
    F: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Strides are of the batch, the head and the position. But for the mask's, they are in eights.

    There are `F.groups` heads, of which each `F.sharing` have the same keys and values.
    """
    q, k, v, mask, channels, y = tensors
    down = tl.cdiv(queries, T.rows)
    top, head = tl.program_id(0) % down * T.rows, tl.program_id(0) // down % F.groups
    sample, own = (tl.program_id(0) // down // F.groups).to(tl.int64), head.to(tl.int64)
    m = top + tl.arange(0, T.rows)
    q += (sample * q_strides[0] + own * q_strides[1]) * 8
    k += (sample * k_strides[0] + own // F.sharing * k_strides[1]) * 8
    v += (sample * v_strides[0] + own // F.sharing * v_strides[1]) * 8
    if mask is not None:
        mask += sample * mask_strides[0] + own * mask_strides[1]
    await_inputs(F)
    query = _rows(q, q_strides[2] * 8, top, queries, T.rows, F.inputs)
    d = tl.arange(0, max(triton.next_power_of_2(F.outputs), 16))
    peak = tl.full((T.rows,), 2 * _LOWEST, tl.float32)
    state = (peak, tl.zeros_like(peak), tl.zeros((T.rows, d.shape[0]), tl.float32))
    sources, steps = (k, v, mask), (k_strides[2] * 8, v_strides[2] * 8, mask_strides[2])
    end = tl.minimum(keys, top + T.rows) if F.causal else keys
    whole = (tl.minimum(keys, top) if F.causal else keys) // T.columns * T.columns
    state = _attend(state, query, m, sources, steps, 0, whole, scale, T.columns, False, F)
    _, total, sums = _attend(state, query, m, sources, steps, whole, end, scale, T.depth, True, F)
    sums *= tl.where(total == 0, 0.0, 1 / tl.where(total == 0, 1.0, total))[:, None]
    n = head * F.outputs + (d % F.outputs)[None, :]
    result = finish(sums, channels, n, None, numbers, y.dtype.element_ty, F)
    kept = (m[:, None] < queries) & (d[None, :] < F.outputs)
    tl.store(y + (sample * queries + m[:, None]) * F.columns + n, result, kept)
