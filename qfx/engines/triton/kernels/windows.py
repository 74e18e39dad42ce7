"""Finding a conv's operands in an input of any rank, with channels last."""

import triton
import triton.language as tl


@triton.jit
def corner_of(
    row: tl.tensor, sizes: tl.tuple, counts: tl.tuple, RUN: tl.constexpr, F: tl.constexpr
) -> tl.tuple:
    """Where each row's window starts: its pixel in the whole input, then its place on each axis.

    A row stands for `RUN` neighbouring positions of the result, on the last axis.
    """
    places = ()
    for axis in tl.static_range(F.rank - 1, -1, -1):
        place = row % counts[axis] * F.stride[axis] * (RUN if axis == F.rank - 1 else 1)
        places = (place - F.padding[axis],) + places  # noqa: RUF005  Triton has no `*`.
        row //= counts[axis]
    pixel = row.to(tl.int64)
    for axis in tl.static_range(F.rank):
        pixel = pixel * sizes[axis] + places[axis]
    return (pixel,) + places  # noqa: RUF005


@triton.jit
def is_inside(place: tl.tensor, size: tl.tensor) -> tl.tensor:
    return place.to(tl.uint32) < size  # Unsigned, so that one comparison serves for both ends.


@triton.jit
def reach(corner: tl.tuple, tap: tl.tensor, sizes: tl.tuple, F: tl.constexpr) -> tl.tuple:
    """How many pixels a tap of the kernel lies from each corner, and whether it is in the input."""
    pixels, inside = tl.cast(0, tl.int64), tl.full(corner[0].shape, True, tl.int1)
    for axis in tl.static_range(F.rank):
        step = tap // F.taps_after[axis] % F.kernel[axis] * F.dilation[axis]
        pixels = pixels * sizes[axis] + step
        if F.padding[axis]:
            inside &= is_inside(corner[axis + 1] + step, sizes[axis])
    return pixels, inside
