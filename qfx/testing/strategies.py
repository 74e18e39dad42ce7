"""Hypothesis strategies for whole models, their calibration data and qfx's settings."""

import dataclasses
import functools
import math
import re
from collections.abc import Sequence

import torch
from hypothesis import strategies as st
from torch import Tensor, nn

from qfx.errors import Error
from qfx.ir.analysis.origin import Pattern
from qfx.ir.numbers.formats import FLOAT8, INT4, UINT4
from qfx.ir.numbers.spec import Spec
from qfx.ir.types import Anything, Handle
from qfx.targets import Target, get_target
from qfx.testing.draft import IMPORTS, Draft
from qfx.testing.layers import LAYERS, Layer

_LARGEST_SAMPLE = 1000
_DATA = (
    "torch.randn({})",
    "torch.rand({})",
    "torch.randn({}) ** 3",
    "torch.randn({}) * 0.01",
    "torch.randn({}) * 10 - 20",
    "torch.zeros({})",
)
_STATISTICS = """
for norm in model.modules():
    for name in ("running_mean", "running_var", "weight", "bias"):
        if hasattr(norm, "running_mean") and getattr(norm, name) is not None:
            nn.init.uniform_(getattr(norm, name), 0.2 if name == "running_var" else -1, 2)"""


@dataclasses.dataclass(frozen=True, repr=False)
class Case:
    """A model and its calibration batches. It prints as the code that makes them."""

    source: str

    @functools.cached_property
    def _scope(self) -> dict[str, Anything]:
        scope = {"__name__": "case"}
        with torch.random.fork_rng(devices=[]):
            exec(self.source, scope)
        return scope

    @property
    def model(self) -> nn.Module:
        return self._scope["model"]

    @property
    def batches(self) -> list[Tensor]:
        return self._scope["batches"]

    def __repr__(self) -> str:
        return f'Case("""{self.source}""")'

    def _repr_pretty_(self, printer: Handle, cycle: bool) -> None:
        printer.text(repr(self))


@st.composite
def cases(
    draw: st.DrawFn,
    layers: Sequence[str | Layer] = tuple(LAYERS),
    *,
    max_layers: int = 8,
    max_rank: int = 5,
    one_batch_size: bool = False,
    shapes: int = 1,
) -> Case:
    """Models of one input, with chains, branches and at least one layer with weights.

    Args:
        layers: Names from `LAYERS`, or functions like those there.
        max_rank: Of the input, from 2 to 5.
        one_batch_size: Whether all the batches have the same size.
        shapes: At least how many different shapes the batches have. They differ in the batch size,
            and in one more axis if the model takes that.
    """
    if unknown := [layer for layer in layers if isinstance(layer, str) and layer not in LAYERS]:
        raise Error(f"There is no layer {unknown[0]!r}. Use some of: {', '.join(LAYERS)}.")
    writers = [LAYERS[layer] if isinstance(layer, str) else layer for layer in layers]
    rank = draw(st.sampled_from([n for n in (2, 2, 2, 1, 1, 0, 3) if n + 2 <= max_rank]))
    sides = st.integers(3, 5 if rank == 3 else 9)
    shape = (draw(st.integers(1, 6)), *(draw(sides) for _ in range(rank)))
    d = Draft(draw, shape)

    def small(shape: tuple[int, ...]) -> bool:
        return math.prod(shape[1:]) <= _LARGEST_SAMPLE

    # Each layer has its own flag, and not one count, so that shrinking can delete any of them.
    for _ in range(max_layers):
        if d.integer(0, 5) and (expression := d.choice(*writers)(d, d.tensor(small))):
            result = d.line(expression)
            # Most ops are quantized, and fused, only when they lie between two such layers.
            if "conv" in layers and d.integer(0, 2) == 2 and small(d.shape(result)):
                d.line(LAYERS["conv"](d, result) or str(LAYERS["linear"](d, result)))
    if not any(re.match(r"nn.(Linear|Conv\d)", code) for code in d.attributes.values()):
        d.line(str(LAYERS["linear"](d, d.tensor(small))))

    batch = st.tuples(st.sampled_from(_DATA), st.sampled_from([2] if one_batch_size else [2, 1, 3]))
    drawn = draw(st.lists(batch, min_size=1, max_size=3))
    sized = [(data, (size, *shape)) for data, size in drawn]
    if shapes > 1:
        axis = d.integer(1, len(shape))
        for extra in range(shapes - len({size for _, size in drawn})):
            longer = (*shape[: axis - 1], shape[axis - 1] + d.integer(0, 4), *shape[axis:])
            sample = longer if axis > 1 and d.takes(longer) else shape
            sized.append((sized[extra % len(drawn)][0], (4 + extra, *sample)))
    batches = [data.format(str(full)[1:-1]) for data, full in sized]
    return Case(
        f"\n{IMPORTS}\n\n{d.source()}\n\n"
        # An engine's kernels, and so its faults, depend on the number of threads.
        f"torch.set_num_threads({torch.get_num_threads()})\n"
        f"torch.manual_seed({d.integer(0, 3)})\nmodel = Model().eval()"
        f"{_STATISTICS if 'BatchNorm' in d.source() else ''}\n"
        f"batches = [{', '.join(batches)}]\n"
    )


@st.composite
def specs(draw: st.DrawFn) -> Spec:
    """Per-tensor specs of 8 bits."""
    dtype = draw(st.sampled_from([torch.uint8, torch.int8]))
    observer = draw(st.sampled_from(["minmax", "histogram"]))
    return Spec(dtype=dtype, symmetric=draw(st.booleans()), observer=observer)


@st.composite
def targets(
    draw: st.DrawFn, presets: Sequence[str] = ("cpu", "qnnpack", "migraphx", "tensorrt")
) -> Target | str:
    """The presets' names, and variations of the presets."""
    name = draw(st.sampled_from(presets))
    if not draw(st.booleans()):
        return name
    preset = get_target(name)
    return dataclasses.replace(
        preset,
        activation=draw(specs()),
        weight=dataclasses.replace(preset.weight, axis=draw(st.sampled_from([0, None]))),
        quantize_outputs=preset.quantize_outputs or draw(st.booleans()),
    )


@st.composite
def formats(draw: st.DrawFn) -> Target:
    """Targets in any number format, with or without blocks and quantized activations."""
    dtype = draw(st.sampled_from([INT4, UINT4, torch.int8, torch.uint8, *FLOAT8]))
    weight = Spec(
        dtype=dtype,
        symmetric=draw(st.booleans()),
        axis=draw(st.sampled_from([0, None])),
        block_size=draw(st.sampled_from([None, 2, 3, 4, 32])),
        observer=draw(st.sampled_from(["minmax", "search"])),
    )
    activation = draw(st.sampled_from([None, Spec(dtype=torch.uint8), Spec(dtype=dtype)]))
    return Target(name="drawn", activation=activation, weight=weight, embedding=weight)


@st.composite
def overrides(draw: st.DrawFn, model: nn.Module) -> dict[Pattern, Target | None]:
    """Other formats, or float, for some of a model's layers."""
    layers = {path: x for path, x in model.named_modules() if path and hasattr(x, "weight")}
    patterns: list[Pattern] = [*layers, *dict.fromkeys(map(type, layers.values()))]
    if not patterns:
        return {}
    return draw(st.dictionaries(st.sampled_from(patterns), st.none() | formats(), max_size=2))
