"""Judging an output as what it is: logits, embeddings, or other values."""

import dataclasses
import enum
import math
import re
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from qfx.ir.edit import is_float, op_of, results_of, value_of
from qfx.ir.module import Module
from qfx.ir.numbers import qdq
from qfx.ir.numbers.formats import Format
from qfx.ir.roles import is_product, role_of
from qfx.ir.state import State
from qfx.ir.types import Anything

aten = torch.ops.aten
_LEAST_CLASSES, _SPREADS = 10, (0.5, 20.0)
_NORMS = {aten.layer_norm, aten.rms_norm, aten.linalg_vector_norm, aten.norm, aten.rsqrt}
_SELECTIONS = {aten.topk, aten.sort, aten.argsort, aten.argmax, aten.argmin, aten.nonzero}
_PASSING = ("reshape", "select", "dropout", "add", "mul", "avg_pool", "clamp")
_CASTS = {aten.to, aten._to_copy, aten.clone, aten.alias, aten.expand, aten.expand_as}
_CASTS |= {aten.div, aten.sum, aten.clamp_min, aten.index, aten.log_softmax}


class Kind(enum.Enum):
    """What an output is. The value is the error that 8 bits may have: docs/accuracy.md says why."""

    TOKENS = 0.015  # Logits for each position. The mean KL divergence, in nats.
    CLASSES = 0.1  # Logits for each sample, likewise.
    EMBEDDINGS = 0.004  # One minus the mean cosine.
    VALUES = 0.01  # The error's power over the signal's.


class Ending(enum.Enum):
    """How a graph makes an output."""

    LAYER = enum.auto()
    NORM = enum.auto()
    SELECTION = enum.auto()  # A small error can reorder it, so it is not judged value by value.


@dataclasses.dataclass(frozen=True)
class Score:
    """How near one output is to the float model's.

    Attributes:
        measure: "KL divergence", "cosine" or "SQNR".
        limit: The worst value that passes.
        strain: The error over the one that is allowed.
        agreement: For logits, how often both models rank the same class or token first.
    """

    output: str
    measure: str
    value: float
    limit: float
    strain: float
    agreement: float | None = None

    @staticmethod
    def of(output: str, kind: Kind, error: float, leniency: float, agreement: float) -> "Score":
        error, allowed = math.inf if math.isnan(error) else error, kind.value * leniency
        if kind is Kind.EMBEDDINGS:
            return Score(output, "cosine", 1 - error, 1 - allowed, error / allowed)
        if kind is Kind.VALUES:
            return Score(output, "SQNR", _decibels(error), _decibels(allowed), error / allowed)
        return Score(output, "KL divergence", error, allowed, error / allowed, agreement)

    @property
    def passes(self) -> bool:
        return self.strain <= 1

    def __str__(self) -> str:
        form = "{:.1f} dB" if self.measure == "SQNR" else "{:.4f}"
        value, limit = form.format(self.value), form.format(self.limit)
        bound = "most" if self.measure == "KL divergence" else "least"
        return f"{self.measure} of {self.output} {value} (at {bound} {limit})"


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What `quantize` found when it checked a graph.

    Attributes:
        score: That of the worst output.
        unrepaired: The worst output's value before any repair.
        repaired: How many ops were changed for it.
        held_out: Whether the samples set no range. A single one must.
    """

    score: Score
    unrepaired: float
    repaired: int
    samples: int
    held_out: bool

    @staticmethod
    def of(graph: GraphModule) -> "Verdict | None":
        facts: Anything = State(graph).notes.get("verdict")
        return facts and Verdict(**facts | {"score": Score(**facts["score"])})

    def keep(self, graph: GraphModule) -> None:
        State(graph).notes = {**State(graph).notes, "verdict": dataclasses.asdict(self)}

    def __str__(self) -> str:
        outcome = "passes" if self.score.passes else "falls short"
        data = f"{self.samples} {'held-out' if self.held_out else 'calibration'} sample"
        before = f", from {self.unrepaired:.4g} before {self.repaired} repairs" * bool(
            self.repaired
        )
        return f"{outcome}: {self.score} on {data}{'s' * (self.samples > 1)}{before}"


def _decibels(error: float) -> float:
    return -10 * math.log10(error) if error > 0 else math.inf


def leniency_for(formats: Iterable[Format]) -> float:
    """Whoever asks for fewer bits accepts more error: 12 dB for 4 bits, and 6 for FP8."""
    return max((16 if x.packed else 1 if x.integer else 4 for x in formats), default=1)


def formats_in(graph: nn.Module) -> set[Format]:
    graphs = (x for x in graph.modules() if isinstance(x, GraphModule))
    return {qdq.format_in(node) for x in graphs for node in x.graph.nodes if qdq.is_qdq(node)}


def plain_name(path: str) -> str:
    return path.lstrip(".") or "output"


def is_cache(name: str) -> bool:
    """A cache is no result: what it does to later ones shows in those."""
    return name.partition(".")[0] in ("past_key_values", "cache", "cache_params", "cross")


def endings(graph: nn.Module) -> dict[str, Ending]:
    """By each output's name, where the graph tells."""
    if not isinstance(graph, Module):
        return {}
    pairs = zip(graph.signature.result.paths(""), results_of(graph), strict=False)
    found = ((path, _ending(node)) for path, node in pairs if is_float(node))
    return {plain_name(path): ending for path, ending in found if ending}


def _ending(result: Node) -> Ending | None:
    """From the ops between the output and the layers or norms before it."""
    pending, seen, ends = [(result, True)], set[Node](), set[Ending | None]()
    while pending:
        node, plain = pending.pop()
        if node in seen or not node.op.startswith("call") or node.target is aten.sym_size.int:
            continue
        seen.add(node)
        if op_of(node) in _SELECTIONS and is_float(node.args[0]):
            return Ending.SELECTION
        if op_of(node) in _NORMS or is_product(node):
            linear = role_of(node) in ("linear", "matmul")
            kind = Ending.NORM if op_of(node) in _NORMS else Ending.LAYER if linear else None
            ends.add(kind if plain else None)
            continue
        keeps = role_of(node) in _PASSING or op_of(node) in _CASTS or qdq.is_qdq(node)
        keeps |= node.op == "call_module"  # An observer.
        pending += [(x, plain and (keeps or not is_float(node))) for x in node.all_input_nodes]
    if Ending.NORM in ends:
        return Ending.NORM
    return Ending.LAYER if ends == {Ending.LAYER} and value_of(result).ndim > 1 else None


def kind_of(name: str, x: Tensor, ending: Ending | None) -> Kind:
    """By the name of a result's field, or else by how the graph ends and by the values."""
    if x.ndim not in (2, 3) or x.shape[-1] < 2:
        return Kind.VALUES
    logits = Kind.TOKENS if x.ndim == 3 else Kind.CLASSES
    if "logits" in name:
        return logits
    if re.search("embed|hidden_state|pooler", name) or ending is Ending.NORM:
        return Kind.EMBEDDINGS
    if ending is Ending.LAYER and x.shape[-1] >= _LEAST_CLASSES and x.numel():
        spread = float(x.float().nan_to_num(0, 0, 0).clamp(-1e3, 1e3).std(-1).mean())
        return logits if _SPREADS[0] < spread < _SPREADS[1] else Kind.VALUES
    return Kind.VALUES


def masks_in(inputs: Iterable[tuple[str, object]]) -> list[Tensor]:
    """For each mask among a call's named inputs, which positions are real. A decoder's is first."""
    found = [
        ("decoder" not in name, x == 0 if "padding" in name else x != 0)
        for name, x in inputs
        if "mask" in name and isinstance(x, Tensor) and x.ndim == 2
        if x.dtype == torch.bool or ((x == 0) | (x == 1)).all()
    ]
    return [mask for _, mask in sorted(found, key=lambda pair: pair[0])]


def unpadded(x: Tensor, masks: Sequence[Tensor]) -> Tensor:
    """An output without the positions that are padding, if it has a row for each position."""
    mask = next((m for m in masks if x.ndim > 2 and m.shape == x.shape[:2] and m.any()), None)
    return x if mask is None else x[mask.to(x.device)]


def errors(kind: Kind, x: Tensor, y: Tensor) -> Tensor:
    """For each row of logits its KL divergence, and of embeddings one minus its cosine."""
    x, y = x.reshape(-1, x.shape[-1]).float(), y.reshape(-1, y.shape[-1]).float()
    if kind is Kind.EMBEDDINGS:
        cosines = torch.cosine_similarity(x.double(), y.double(), eps=1e-150)
        return (1 - cosines).masked_fill((x == y).all(1), 0)
    x, y = x.log_softmax(1), y.log_softmax(1)
    return (x.exp() * (x - y)).where(x.exp() > 0, 0).sum(1).clamp(min=0)


def probe(kind: Kind, x: Tensor, generator: torch.Generator) -> Tensor:
    """A random direction whose product with a small change of `x`, squared, is its mean error."""
    x = x.detach().float().nan_to_num(0, 1e4, -1e4)
    noise, rows = torch.randn(x.shape, generator=generator).to(x.device), x.shape[:-1].numel()
    if kind is Kind.VALUES:
        return noise / x.norm().clamp(min=1e-30)
    if kind is Kind.EMBEDDINGS:
        length = x.norm(dim=-1, keepdim=True).clamp(min=1e-30)
        across = noise - (noise * x).sum(-1, keepdim=True) * x / length**2
        return across / length / (2 * rows) ** 0.5
    weighted = (shares := x.softmax(-1)).sqrt() * noise
    return (weighted - shares * weighted.sum(-1, keepdim=True)) / (2 * rows) ** 0.5
