"""What a kernel is compiled for. Sizes that may vary between calls are not part of it."""

import dataclasses
import math

import torch

from qfx.engines.triton.gpu import Gpu
from qfx.ir.numbers.fused import Epilogue
from qfx.ir.types import Runtime

_CACHED = 2**24  # Weights that stay in a GPU's cache beside the activations.


@dataclasses.dataclass(frozen=True)
class Tile:
    """The work of one program.

    Attributes:
        rows, columns: Of the result.
        depth: How many products of each sum it takes in a step.
        stages: How many steps' operands are being loaded at once.
        described: Whether it loads through TMA.
        persistent: How many programs each multiprocessor gets, if they loop over the tiles.
        swapped: Whether the weights are the first operand, which may stay in registers.
        prefetch: Whether it asks for its weights before its inputs are ready.
        overlaps: Whether it may start while the last kernel still runs. Its programs then crowd
            onto the processors that are free first, which costs large tiles more than it saves.
    """

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    described: bool = False
    persistent: int = 0
    swapped: bool = False
    prefetch: bool = False
    overlaps: bool = True

    @property
    def area(self) -> int:
        return self.rows * self.columns


@dataclasses.dataclass(frozen=True, kw_only=True)
class Form:
    """The fields of a `fused.Layer` or `Attention` that choose code, and fixed sizes.

    Attributes:
        types: Of the op's operands, in order. One that is absent has None.
        result: The type of its result.
        groups, outputs, inputs: The last two are for each group or head. All are 0 if they vary.
        columns: Of `channels`.
        shifted: Whether the input has a zero point.
        limited: Whether the result has a lower limit, and an upper one.
    """

    gpu: Gpu
    types: tuple[torch.dtype | None, ...]
    result: torch.dtype
    groups: int
    outputs: int
    inputs: int
    columns: int

    residual_last: bool
    activation: str | None
    bounds: tuple[float, float]
    slope: float
    gated: bool
    rescaled: bool
    limited: tuple[bool, ...]

    kernel: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    shifted: bool = False
    asymmetric: bool = False
    block: int = 0
    computed: bool = False

    causal: bool = False
    sharing: int = 1

    @staticmethod
    def of(options: Epilogue, **facts: Runtime) -> "Form":
        names = {field.name for field in dataclasses.fields(Form)}
        shared = {name: value for name, value in vars(options).items() if name in names}
        return Form(
            **shared | facts,
            result=options.dtype,
            limited=tuple(map(math.isfinite, options.limits)),
        )

    @property
    def operand(self) -> torch.dtype:
        """The type of its input."""
        assert self.types[0]
        return self.types[0]

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def taps_after(self) -> tuple[int, ...]:
        """For each axis, how many taps lie between two neighbours on it."""
        return tuple(math.prod(self.kernel[axis + 1 :]) for axis in range(self.rank))

    @property
    def depth(self) -> int:
        """The products in each sum."""
        return self.taps * self.inputs

    @property
    def padded(self) -> bool:
        return any(self.padding)

    @property
    def large(self) -> bool:
        return self.groups == 1 and self.outputs * self.depth > _CACHED

    @property
    def bounded(self) -> tuple[bool, ...]:
        return tuple(map(math.isfinite, self.bounds))

    @property
    def quantized(self) -> bool:
        return self.result.itemsize == 1

    @property
    def largest(self) -> float:
        return torch.finfo(self.result).max
