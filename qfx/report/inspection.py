"""What is quantized, what stayed in float, what stayed in PyTorch, and why."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator

from torch import nn
from torch.fx import Node

from qfx.capturing import autocast
from qfx.capturing.foreign import adopt
from qfx.engines import Lowered
from qfx.engines.base import Kernels
from qfx.engines.plan import specialize
from qfx.engines.wrappers.tuned import engine_of
from qfx.ir.analysis.origin import name_of, op_name
from qfx.ir.analysis.shapes import example_shape
from qfx.ir.analysis.work import bodies_of, is_unknown
from qfx.ir.edit import nodes_in, operand, value_of
from qfx.ir.module import device_of
from qfx.ir.numbers import float4, fused, qdq
from qfx.ir.numbers.annotations import reason_of
from qfx.ir.numbers.formats import format_of
from qfx.ir.numbers.layers import has_quantized_scores, is_compressed_layer
from qfx.ir.partial import Partial, is_hollow
from qfx.ir.roles import is_lookup, multiply_adds, role_of
from qfx.ir.state import State
from qfx.report.measures import Verdict


@dataclasses.dataclass(frozen=True)
class Layer:
    """One op.

    Attributes:
        precision: That of its widest operand, such as "int8" or "float", or else such as
            "int4 weights".
        reason: Why it is in float, or not in the format that its target has.
    """

    name: str
    op: str
    multiply_adds: int
    precision: str
    reason: str | None = None


@dataclasses.dataclass(frozen=True)
class Inspection:
    """Counts are for the shapes of the example that the graph was captured on.

    Attributes:
        layers: Every op that has multiply-adds, or may have.
        in_pytorch: The ops that the engine does not run, at those shapes or any seen since.
        partitions: How many separate programs the engine runs. None if the graph is not lowered.
        size: The bytes of all weights.
        tables: The embeddings.
        remarks: Why the engine's programs are slower than they might be, as calls have shown.
        verdict: What `quantize` found when it checked the graph.
    """

    target: str | None
    engine: str | None
    layers: tuple[Layer, ...]
    in_pytorch: tuple[Layer, ...]
    partitions: int | None
    size: int
    _executed: Callable[[Kernels], int | None] = dataclasses.field(repr=False, compare=False)
    tables: tuple[Layer, ...] = ()
    remarks: tuple[str, ...] = ()
    verdict: Verdict | None = None

    @property
    def in_float(self) -> tuple[Layer, ...]:
        return tuple(layer for layer in self.layers if layer.precision == "float")

    @property
    def multiply_adds(self) -> int:
        return sum(layer.multiply_adds for layer in self.layers)

    @property
    def shares(self) -> dict[str, float]:
        """The share of the multiply-adds that the graph has in each precision."""
        counts = collections.Counter[str]()
        for layer in self.layers:
            counts[layer.precision] += layer.multiply_adds
        return {name: count / self.multiply_adds for name, count in counts.most_common() if count}

    @property
    def int8_share(self) -> float:
        """The share of the multiply-adds that the graph has in int8."""
        return self.shares.get("int8", 0.0)

    @functools.cached_property
    def executed_int8_share(self) -> float | None:
        """The same, counted from the kernels that the engine chose. None if it cannot tell."""
        return self._executed_share("int8")

    @functools.cached_property
    def executed_float8_share(self) -> float | None:
        """Likewise, the share in FP8."""
        return self._executed_share("float8")

    @functools.cached_property
    def executed_compressed_share(self) -> float | None:
        """Likewise, the share in kernels that take float inputs and compressed weights."""
        return self._executed_share("compressed")

    def _executed_share(self, kind: Kernels) -> float | None:
        with autocast.only({}):
            count = self._executed(kind)
        return None if count is None else count / max(self.multiply_adds, 1)

    def to_dict(self) -> dict[str, object]:
        names = "target engine partitions size multiply_adds int8_share executed_int8_share shares"
        names += " executed_compressed_share" * any(" " in name for name in self.shares)
        names += " executed_float8_share" * ("float8" in self.shares) + " remarks" * bool(
            self.remarks
        )
        checked = {"quality": dataclasses.asdict(self.verdict)} if self.verdict else {}
        return (
            {name: getattr(self, name) for name in names.split()}
            | checked
            | {
                name: [dataclasses.asdict(layer) for layer in getattr(self, name)]
                for name in ("layers", "in_float", "in_pytorch", "tables")
            }
        )

    def __str__(self) -> str:
        return table(self.rows())

    def _share_rows(self) -> Iterator[tuple[str, str]]:
        shares = {name: share for name, share in self.shares.items() if name != "float"}
        for name, share in (shares or {"int8": 0.0}).items():
            text = f"{share:.1%} of {self.multiply_adds:,} multiply-adds"
            if (executed := getattr(self, f"executed_{name}_share", None)) is not None:
                text += f"; {executed:.1%} by the engine's kernels"
            yield f"in {name}", text
        if any(" " in name for name in shares) and self.executed_compressed_share is not None:
            yield "compressed", f"{self.executed_compressed_share:.1%} by the engine's kernels"

    def rows(self) -> list[tuple[str, str]]:
        noted = [x for x in (*self.layers, *self.tables) if x.reason and x.precision != "float"]
        wider, experts = ([x for x in noted if (x.op == "experts") is own] for own in (False, True))
        tables = [x for x in self.tables if x.reason and x.precision == "float"]
        where = f"{self.engine}, in {self.partitions} part{'s' * (self.partitions != 1)}"
        return [
            ("target", self.target or "none"),
            ("engine", where if self.engine else "none: the graph runs in PyTorch"),
            ("weights", megabytes(self.size)),
            *([("quality", str(self.verdict))] if self.verdict else ()),
            *self._share_rows(),
            *(_grouped("wider", wider) if wider else ()),
            *(_grouped("experts", experts) if experts else ()),
            *_grouped("in float", [*self.in_float, *tables]),
            *(_grouped("in PyTorch", self.in_pytorch) if self.engine else ()),
            *(("remarks" * (i == 0), remark) for i, remark in enumerate(self.remarks)),
        ]


def megabytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e5 else f"{size / 1e3:.1f} kB"


def table(rows: Iterable[tuple[str, str]]) -> str:
    # Names may come from a file, and must not steer the terminal.
    lines = (f"{label:<16} {text}" for label, text in rows)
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
    return sum(
        tensor.nbytes
        for tensor in (*module.parameters(), *module.buffers())
        if not is_hollow(tensor)
    )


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
    if lowered and plan and plan is not lowered.plan:  # One for all shapes may have failed.
        failed = {node.name: why for node, why in lowered.plan.in_pytorch.items()}
        for part in plan.parts:
            if why := failed.get(plan.ops_of(part)[-1].name):
                plan.drop(part, why)
    left = plan.in_pytorch if plan else {}
    slow = lowered.engine.slow_layers(plan.graph) if lowered and plan else {}
    slow |= dict.fromkeys(left, "it runs in PyTorch, which only simulates int8")
    names = {node.name for node in left}
    elsewhere = lowered.in_pytorch() if lowered else {}
    left = left | {node: why for node, why in elsewhere.items() if node.name not in names}
    calls = (node for node in nodes if node.op == "call_function")
    found = ((node, x) for node in calls for x in _products(node, slow.get(node)))
    layers = [x for node, x in found if x.multiply_adds or is_unknown(node)]

    def executed(kind: Kernels) -> int | None:
        if lowered is None or plan is None:
            return None
        pairs = [(engine_of(part.program, lowered.engine), part.graph) for part in plan.parts]
        return _total([engine.multiply_adds(part, kind) for engine, part in pairs])

    return Inspection(
        getattr(State(graph).target, "name", None),
        lowered.engine.name if lowered else None,
        tuple(layers),
        tuple(_layer(node, reason) for node, reason in left.items()),
        len(plan.parts) if plan else None,
        weight_bytes(graph),
        executed,
        tuple(_layer(node, None) for node in nodes if is_lookup(node)),
        tuple(lowered.remarks() if lowered else ()),
        Verdict.of(graph),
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
        _executed=lambda kind: _total([part._executed(kind) for part in parts]),
        tables=tuple(x for part in parts for x in part.tables),
        remarks=tuple(x for part in parts for x in part.remarks),
        verdict=max(
            filter(None, (x.verdict for x in parts)), key=lambda x: x.score.strain, default=None
        ),
    )


def _products(node: Node, slow: str | None) -> list[Layer]:
    """Attention with quantized scores counts as two layers, since its weights are in float."""
    whole = _layer(node, slow)
    if slow or not has_quantized_scores(node):
        return [whole]
    scores = math.prod(example_shape(operand(node))) * example_shape(operand(node, 1))[-2]
    rest, why = whole.multiply_adds - scores, "only its query and key are multiplied in int8"
    return [
        dataclasses.replace(whole, multiply_adds=scores),
        dataclasses.replace(whole, multiply_adds=rest, precision="float", reason=why),
    ]


def _layer(node: Node, slow: str | None) -> Layer:
    precision, reason = "float", slow or str(reason_of(node) or "") or None
    work = multiply_adds(node, example_shape)
    operands = node.args[: 1 if is_lookup(node) else 2 if role_of(node) else 0]
    if (
        not slow
        and operands
        and (is_compressed_layer(node) or all(map(qdq.is_dequantize, operands)))
    ):
        formats = [qdq.format_in(x) for x in nodes_in(operands) if qdq.is_dequantize(x)]
        widest = max(formats, key=lambda number: number.bits)
        precision = f"{formats[-1].name} weights" if is_compressed_layer(node) else widest.name
        if getattr(operands[0], "target", None) is float4.ROUND:
            precision = float4.VALUES.name
    elif node.target is fused.LAYER and not slow:
        precision = _fused_precision(node)
    elif is_unknown(node):
        guess = "counts as a matrix product" if work else "is not counted"
        reason = f"qfx does not know this custom op, so its work {guess}"
    elif reason is None and bodies_of(node):
        reason = "qfx does not quantize inside this op. A `while_loop` counts as one round"
    elif reason is None and not is_lookup(node):
        reason = "no pass quantized it" if role_of(node) else "qfx does not quantize this op"
    return Layer(name_of(node), op_name(node), work, precision, reason)


def _fused_precision(layer: Node) -> str:
    x, weight = (value_of(operand(layer, i)).dtype for i in (0, 1))
    name = "int4" if fused.layer_of(layer).block else format_of(weight).name
    return name if x.itemsize == 1 else f"{name} weights"
