"""What passes record about a whole graph."""

from collections.abc import Callable, Mapping
from typing import Generic, TypeVar, cast

from torch import Tensor
from torch.fx import GraphModule

from qfx.ir.numbers.target import Repair, Rules, Target
from qfx.ir.types import Anything

T = TypeVar("T")


class _Field(Generic[T]):
    """Kept in the graph's `meta`, which torch.fx copies with it, at times shallowly."""

    def __init__(self, default: T) -> None:
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, state: "State", owner: type) -> T:
        return state.meta.get("qfx", {}).get(self.name, self.default)

    def __set__(self, state: "State", value: T) -> None:
        state.meta["qfx"] = {**state.meta.get("qfx", {}), self.name: value}


class State:
    """A graph's one record. `State(graph).observed = True` writes to the graph.

    Attributes:
        target: What it was annotated for. None for a float graph, and for another tool's.
        modules: From the path of each of the model's modules to its class and bases, by name.
        notes: Plain facts that `save` keeps, such as how the command preprocesses images.
        parameters: For a model of transformers, its small tensors under their own names, from
            which the graph may hold only what was computed. A checkpoint needs them.
        factors: Under a layer's name with ":input" or ":result", what smoothing has multiplied
            that tensor by through the weights before it.
        canonical: Whether `Canonicalize` has run.
        observed: Whether it holds observers.
        settles: Whether a pass may leave a weight as a `Quotient`, for a recipe to settle.
        held_out: If set, `Calibrate` has it run the batches, for the check of the result.
        repairs: What `Annotate` is to give the nodes of these names, after that check.
        file: If its weights are mapped, raises an Error once their file has been written to.
    """

    target = _Field[Target | None](None)
    modules = _Field[Mapping[str, tuple[str, ...]]]({})
    notes = _Field[Mapping[str, object]]({})
    parameters = _Field[Mapping[str, Tensor] | None](None)
    factors = _Field[Mapping[str, Tensor] | None](None)
    canonical = _Field(False)
    observed = _Field(False)
    settles = _Field(False)
    held_out = _Field[Anything](None)
    repairs = _Field[Mapping[str, Repair]]({})
    file = _Field[Callable[[], None] | None](None)

    def __init__(self, graph: GraphModule) -> None:
        self.meta = graph.meta

    @property
    def input_ranges(self) -> Mapping[str, tuple[float, float]]:
        """The least and the greatest value that each input had in calibration, by its name."""
        return cast("Mapping[str, tuple[float, float]]", self.notes.get("input_ranges", {}))

    @property
    def input_peaks(self) -> Mapping[str, tuple[float, float]]:
        """The same for the greatest magnitude that it had in each batch."""
        return cast("Mapping[str, tuple[float, float]]", self.notes.get("input_peaks", {}))

    @property
    def rules(self) -> Rules:
        return self.target.rules if self.target else Rules()

    @property
    def engine(self) -> str:
        """The engine that runs it unless another is named."""
        return self.target.engine if self.target else Target.engine
