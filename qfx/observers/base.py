"""The observer that tracks a tensor's extremes, and the step from a range to its qparams."""

import enum

import torch
from torch import Tensor, nn

from qfx.errors import Error
from qfx.ir.numbers import float4
from qfx.ir.numbers.compressed import Compressed
from qfx.ir.numbers.formats import FLOAT4
from qfx.ir.numbers.grid import Grid
from qfx.ir.numbers.spec import Spec


class NotFinite(Error):
    """An observer was shown NaN or infinity."""


class Seen(enum.IntEnum):
    """The most that an observer was shown at one place in a graph."""

    NO_ROWS = 0
    ZEROS = 1
    ONE_ROW = 2  # The same one, over and over.
    VALUES = 3


def qparams(
    spec: Spec, low: Tensor, high: Tensor, global_scale: float | None = None
) -> tuple[Tensor, Tensor]:
    """The scale and zero point that cover `low` to `high`, and represent zero exactly.

    The float32 steps are in the order of PyTorch's observers, so that the results are equal.
    """
    low, high = low.clamp(max=0), high.clamp(min=0)
    steps = spec.qmax - spec.qmin
    if spec.dtype == FLOAT4:
        peaks = torch.maximum(-low, high)
        if spec.has_global_scale and global_scale is None:
            global_scale = float4.global_scale_for(peaks.max())
        return float4.scales(peaks, global_scale), torch.zeros_like(peaks, dtype=torch.int64)
    if spec.symmetric:
        scale = _storable(spec, torch.maximum(-low, high) / (steps / 2))
        middle = 0 if spec.format.signed else (spec.qmin + spec.qmax + 1) // 2
        zero_point = torch.full_like(scale, middle, dtype=torch.int64)
    else:
        # Halving first keeps the width of a range near float32's limits finite, and is exact.
        scale = _storable(spec, (high / 2 - low / 2) / (steps / 2))
        zero_point = (spec.qmin - (low / scale).round().long()).clamp(spec.qmin, spec.qmax)
    return scale, zero_point


def _storable(spec: Spec, scale: Tensor) -> Tensor:
    """Blocks' scales are a good part of a file, so they are float16's where it has one nearby."""
    if spec.block_size:
        half = scale.half().float()
        scale = half.where((half - scale).abs() < scale / 64, scale).where(scale > 0, 2.0**-14)
    return scale.clamp(min=spec.eps)


class Observer(nn.Module):
    """Passes tensors through unchanged, and remembers their lowest and highest values.

    A subclass keeps more in `update`, and narrows the range in `range`.
    """

    low: Tensor
    high: Tensor
    per_channel = True
    any_format = False  # Whether it can also find ranges for FP8, and for blocks.
    mergeable = True
    idempotent = True  # Whether a constant need be shown to it only once.

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        if spec.axis is not None and not self.per_channel:
            raise Error(f"The {spec.observer!r} observer is per tensor. Use 'minmax' with an axis.")
        if (spec.block_size or not spec.format.integer) and not self.any_format:
            raise Error("A Spec in FP8 or with blocks takes the 'minmax' or the 'search' observer.")
        self.spec = spec
        self.watching = "a tensor"
        self.calls_per_batch = 1
        self.calls = 0
        self.frozen = False
        self.shared_peak = 0.0  # That of the weights with which it has one global scale.
        self.rounded: tuple[str, Compressed] | None = None
        self.shifts: dict[str, Tensor] = {}  # What recovery added to the biases of its layers.
        self._seen: dict[int, Seen] = {}
        self._first: dict[int, tuple[float, float, float | None]] = {}
        self.saw_change = False
        self.register_buffer("low", torch.tensor(torch.inf))
        self.register_buffer("high", torch.tensor(-torch.inf))

    def observe_once(self, constant: Tensor) -> None:
        """Take the range of a constant now, and ignore it from then on."""
        if not bool(constant.sum().isfinite() or constant.isfinite().all()):
            raise NotFinite(
                f"There is NaN or infinity in {self.watching}, which is to be quantized. "
                "Fix the model's weights, or keep that layer in float with `exclude=`."
            )
        self(constant)
        self.frozen = True

    def rounded_for(self, name: str) -> Compressed | None:
        """What a pass has rounded the constant of that name to."""
        return self.rounded[1] if self.rounded and self.rounded[0] == name else None

    def forward(self, x: Tensor) -> Tensor:
        return self._observe(x, x)

    def _observe(self, x: Tensor, whole: Tensor) -> Tensor:
        """`x` may be a part of the `whole` tensor that holds its extremes."""
        seen, place = Seen.NO_ROWS, self.calls % self.calls_per_batch
        if x.numel() and not self.frozen:
            data = x.detach().float()
            low, high = _extremes(data, self.spec)
            if not bool((low.isfinite() & high.isfinite()).all()):
                raise NotFinite(
                    f"Calibration batch {self.calls // self.calls_per_batch} gives "
                    f"{'NaN' if low.isnan().any() else 'infinity'} at {self.watching}, which is "
                    "to be quantized. Fix the data, or keep that layer in float with `exclude=`."
                )
            seen = self._classify(place, whole.detach(), float(low.min()), float(high.max()))
            low, high = low.minimum(self.low.to(x.device)), high.maximum(self.high.to(x.device))
            self.update(data, low, high)
            self.low, self.high = low, high
        self._note(place, seen)
        self.calls += 1
        return x

    def _classify(self, place: int, x: Tensor, low: float, high: float) -> Seen:
        row, x = None, torch.atleast_2d(x)
        alike = self._first.get(place, (low, high))[:2] == (low, high)
        self.saw_change |= not alike
        repeats = alike and self._seen.get(place) != Seen.VALUES and torch.equal(x[0], x[-1])
        if repeats and bool((x == x[0]).all()):
            # A weighted sum stands for the row, which could be too large to keep.
            row = float(
                x[0].flatten().float() @ torch.linspace(1, 2, x[0].numel(), device=x.device)
            )
        zeros = low == high == 0
        first = self._first.setdefault(place, (low, high, 0.0 if zeros else row))
        if zeros and alike:
            return Seen.ZEROS
        return Seen.ONE_ROW if row is not None and row == first[2] else Seen.VALUES

    def _note(self, place: int, seen: Seen) -> None:
        self._seen[place] = max(seen, self._seen.get(place, seen))

    def seen_at(self, places: int) -> list[Seen]:
        """What it saw at each of the places that share it, in the order that a graph calls them."""
        if places == self.calls_per_batch and self.calls % places == 0:
            return [self._seen.get(place, Seen.VALUES) for place in range(places)]
        return [max(self._seen.values(), default=Seen.VALUES)] * places

    def update(self, x: Tensor, low: Tensor, high: Tensor) -> None:
        """Take in finite float32 data. `self.low` and `self.high` are still those from before."""

    def merge(self, other: "Observer") -> None:
        """Take in what another observer of the same tensor has seen, if this one is `mergeable`."""
        device = self.low.device if self.calls else other.low.device
        self.low = self.low.to(device).minimum(other.low.to(device))
        self.high = self.high.to(device).maximum(other.high.to(device))
        self.calls += other.calls
        self.saw_change |= other.saw_change
        for place, seen in other._seen.items():
            same = self._first.get(place) in (None, other._first.get(place)) or seen == Seen.NO_ROWS
            self._note(place, seen if same else Seen.VALUES)
        self._first = other._first | self._first

    def range(self) -> tuple[Tensor, Tensor]:
        return self.low, self.high

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        if not self.calls:
            raise Error(f"The observer of {self.watching} has seen no data. Calibrate it first.")
        empty = bool((self.low > self.high).any())
        ends = (self.low, self.high) if empty else self.range()
        return qparams(self.spec, *ends, self.global_scale())

    def peak(self) -> Tensor:
        return torch.maximum(-self.low, self.high).max().clamp(min=self.shared_peak)

    def global_scale(self) -> float | None:
        """An activation's leaves room for twice what was seen, at no cost in precision."""
        room = 2 if self.spec.dynamic else 1
        return float4.global_scale_for(room * self.peak()) if self.spec.has_global_scale else None

    def grid(self) -> Grid:
        return Grid.for_spec(self.spec, *self.calculate_qparams(), self.global_scale())

    def extra_repr(self) -> str:
        return f"low={self.low.min():.4g}, high={self.high.max():.4g}"


def in_memory_order(x: Tensor) -> Tensor:
    """All the elements as a vector, without a copy unless there are gaps between them."""
    return x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).reshape(-1)


def by_scale(x: Tensor, spec: Spec) -> Tensor:
    """The values that share a scale along the last axis, and the scales' own axes before it."""
    if spec.axis is None:
        return in_memory_order(x)
    if not spec.block_size:
        return x.movedim(spec.axis, 0).reshape(x.shape[spec.axis], -1)
    if x.ndim < 2:
        raise Error("A tensor of one axis has no blocks. Leave `block_size` out of its Spec.")
    rows = x.movedim(spec.block_axis, -1)
    if short := -rows.shape[-1] % spec.block_size:  # Every range holds zero anyway.
        rows = nn.functional.pad(rows, (0, short))
    return rows.unflatten(-1, (-1, spec.block_size)).movedim(-2, spec.block_axis % x.ndim)


def _extremes(x: Tensor, spec: Spec) -> tuple[Tensor, Tensor]:
    values = by_scale(x, spec)
    low, high = values.aminmax() if values.ndim == 1 else (values.amin(-1), values.amax(-1))
    return low, high


class MinMax(Observer):
    """The range is everything that was seen."""

    any_format = True


class Dynamic(Observer):
    """Marks the place of a tensor whose range is found on each call. It needs no data."""

    any_format = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.calls, self.frozen = 1, True

    def seen_at(self, places: int) -> list[Seen]:
        return [Seen.VALUES] * places
