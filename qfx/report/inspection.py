"""What is in int8, what stayed in float, what stayed in PyTorch, and why."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable

from torch import nn
from torch.fx import Node

from qfx.capturing import autocast
from qfx.capturing.foreign import adopt
from qfx.engines import Lowered
from qfx.engines.plan import specialize
from qfx.ir import qdq
from qfx.ir.annotations import reason_of
from qfx.ir.edit import nodes_in, operand, value_of
from qfx.ir.formats import format_of
from qfx.ir.module import device_of
from qfx.ir.origin import name_of, op_name
from qfx.ir.partial import Partial
from qfx.ir.roles import multiply_adds, role_of
from qfx.ir.shapes import example_shape
from qfx.ir.state import State
from qfx.ir.work import bodies_of


@dataclasses.dataclass(frozen=True)
class Layer:
    """One op. `precision` is that of its widest operand, and `reason` says why it is not int8."""

    name: str
    op: str
    multiply_adds: int
    precision: str
    reason: str | None = None


@dataclasses.dataclass(frozen=True)
class Inspection:
    """Counts are for the shapes of the example that the graph was captured on.

    Attributes:
        layers: Every op that has multiply-adds.
        in_pytorch: The ops that the engine does not run, at those shapes or any seen since.
        partitions: How many separate programs the engine runs. None if the graph is not lowered.
        size: The bytes of all weights.
    """

    target: str | None
    engine: str | None
    layers: tuple[Layer, ...]
    in_pytorch: tuple[Layer, ...]
    partitions: int | None
    size: int
    _executed: Callable[[], int | None] = dataclasses.field(repr=False, compare=False)

    @property
    def in_float(self) -> tuple[Layer, ...]:
        return tuple(layer for layer in self.layers if layer.precision == "float")

    @property
    def multiply_adds(self) -> int:
        return sum(layer.multiply_adds for layer in self.layers)

    @property
    def int8_share(self) -> float:
        """The share of the multiply-adds that the graph has in int8."""
        int8 = sum(layer.multiply_adds for layer in self.layers if layer.precision == "int8")
        return int8 / max(self.multiply_adds, 1)

    @functools.cached_property
    def executed_int8_share(self) -> float | None:
        """The same, counted from the kernels that the engine chose. None if it cannot tell."""
        with autocast.only({}):
            int8 = self._executed()
        return None if int8 is None else int8 / max(self.multiply_adds, 1)

    def to_dict(self) -> dict[str, object]:
        names = "target engine partitions size multiply_adds int8_share executed_int8_share"
        return {name: getattr(self, name) for name in names.split()} | {
            name: [dataclasses.asdict(layer) for layer in getattr(self, name)]
            for name in ("layers", "in_float", "in_pytorch")
        }

    def __str__(self) -> str:
        return table(self.rows())

    def rows(self) -> list[tuple[str, str]]:
        share = f"{self.int8_share:.1%} of {self.multiply_adds:,} multiply-adds"
        if self.executed_int8_share is not None:
            share += f"; {self.executed_int8_share:.1%} by the engine's kernels"
        where = f"{self.engine}, in {self.partitions} part{'s' * (self.partitions != 1)}"
        return [
            ("target", self.target or "none"),
            ("engine", where if self.engine else "none: the graph runs in PyTorch"),
            ("weights", megabytes(self.size)),
            ("in int8", share),
            *_grouped("in float", self.in_float),
            *(_grouped("in PyTorch", self.in_pytorch) if self.engine else ()),
        ]


def megabytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e5 else f"{size / 1e3:.1f} kB"


def table(rows: Iterable[tuple[str, str]]) -> str:
    # Names may come from a file, and must not steer the terminal.
    lines = (f"{label:<17}{text}" for label, text in rows)
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def _grouped(title: str, layers: Iterable[Layer], most: int = 6) -> list[tuple[str, str]]:
    groups = collections.defaultdict(list)
    for layer in layers:
        groups[layer.op, layer.reason].append(layer.name)
    lines = []
    for (op, reason), names in groups.items():
        more = f" and {len(names) - most} more" if len(names) > most else ""
        lines += [f"{', '.join(names[:most])}{more} ({op}):", f"  {reason}"]
    return [(title if i == 0 else "", line) for i, line in enumerate(lines or ["nothing"])]


def weight_bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


@autocast.only({})
def inspect(module: nn.Module) -> Inspection:
    """Describe a graph, or a module from `qfx.lower`."""
    if isinstance(module, Partial):
        return _merged(module)
    lowered = module if isinstance(module, Lowered) else None
    graph = lowered.graph if lowered else adopt(module, "inspect")
    example = tuple(x.shape for x in graph.signature.inputs)
    plan = lowered.static_plan(example) if lowered else None
    nodes = (plan.graph if plan else specialize(graph, example, device_of(graph))).graph.nodes
    left = plan.in_pytorch if plan else {}
    slow = lowered.engine.slow_layers(plan.graph) if lowered and plan else {}
    slow |= dict.fromkeys(left, "it runs in PyTorch, which only simulates int8")
    names = {node.name for node in left}
    elsewhere = lowered.in_pytorch() if lowered else {}
    left = left | {node: why for node, why in elsewhere.items() if node.name not in names}
    layers = [_layer(node, slow.get(node)) for node in nodes if node.op == "call_function"]

    def executed() -> int | None:
        if lowered is None or plan is None:
            return None
        return _total([lowered.engine.int8_multiply_adds(part.graph) for part in plan.parts])

    return Inspection(
        getattr(State(graph).target, "name", None),
        lowered.engine.name if lowered else None,
        tuple(layer for layer in layers if layer.multiply_adds),
        tuple(_layer(node, reason) for node, reason in left.items()),
        len(plan.parts) if plan else None,
        weight_bytes(graph),
        executed,
    )


def _total(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def _merged(model: Partial) -> Inspection:
    parts = [inspect(part) for part in model.parts.values()]
    own = [
        Layer(path or "the model", "forward", 0, "float", why)
        for path, why in model.left_out.items()
    ]
    reason = "; ".join(f"{layer.name}: {layer.reason}" for layer in own)
    rest = Layer("the model's own code", "forward", model.float_multiply_adds, "float", reason)
    layers = [x for part in parts for x in part.layers]
    return dataclasses.replace(
        parts[0],
        layers=(*layers, rest) if rest.multiply_adds else tuple(layers),
        in_pytorch=(*own, *(x for part in parts for x in part.in_pytorch)),
        partitions=sum(part.partitions or 0 for part in parts) if parts[0].engine else None,
        size=weight_bytes(model.model) + sum(part.size for part in parts),
        _executed=lambda: _total([part._executed() for part in parts]),
    )


def _layer(node: Node, slow: str | None) -> Layer:
    precision, reason = "float", slow or str(reason_of(node) or "") or None
    if not slow and role_of(node) and all(map(qdq.is_dequantize, node.args[:2])):
        formats = [format_of(value_of(operand(x)).dtype) for x in nodes_in(node.args[:2])]
        precision, reason = max(formats, key=lambda number: number.bits).name, None
    elif reason is None and bodies_of(node):
        reason = "qfx does not quantize inside this op. A `while_loop` counts as one round"
    elif reason is None:
        reason = "no pass quantized it" if role_of(node) else "qfx does not quantize this op"
    work = multiply_adds(node, example_shape)
    return Layer(name_of(node), op_name(node), work, precision, reason)
