"""Which precisions are tried for a graph's float work."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import ClassVar, Protocol, TypeVar

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qfx.engines.reference import run
from qfx.engines.verify import Rounding
from qfx.engines.wrappers import Program
from qfx.engines.wrappers.checked import Attempt, Checked
from qfx.errors import Error
from qfx.ir.analysis.masks import masked_scores
from qfx.ir.analysis.origin import describe
from qfx.ir.edit import is_float, is_pointwise, op_of, results_of, value_of
from qfx.ir.numbers import fused, qdq
from qfx.ir.roles import is_product, role_of
from qfx.ir.types import Function, Runtime

aten = torch.ops.aten
DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
_HARMLESS = 50.0  # In dB. Quantizing even the weights alone to 8 bits loses far more.
_HEADROOM = 8  # Later inputs may be larger than those that are checked.
_MASKED = 1e30
_CONVERSIONS = (aten.to, aten._to_copy, aten.type_as, aten.arange, aten.linspace)


def check_name(engine: str, precision: object, names: Sequence[str] = tuple(DTYPES)) -> None:
    if precision not in (None, *names):
        raise Error(f"{engine}'s precision is one of {list(names)}, not {precision!r}.")


def narrowed(precision: str | None) -> torch.dtype | None:
    """For a builder. With None, each tensor keeps the type that it has in the graph."""
    return None if precision in (None, "float32") else DTYPES[str(precision)]


class Narrows(Protocol):
    """An engine whose `precision` names the type of its float work, if the user has chosen one."""

    name: ClassVar[str]

    @property
    def precision(self) -> str | None: ...

    @property
    def verify(self) -> bool: ...

    def narrower(self, part: GraphModule) -> Sequence[str]:
        """The precisions that are faster than float32, to be tried in turn."""


E = TypeVar("E", bound=Narrows)


def checked(
    engine: E, part: GraphModule, make: Callable[[E], Program], everywhere: bool = True
) -> Program:
    """The program in the chosen precision, or else in the narrowest that is harmless.

    A graph in which nothing is quantized has asked for no rounding, and gets none.

    Args:
        everywhere: Whether the engine narrows all float ops, and not only the products.
    """
    if not engine.verify:
        return make(engine)
    nodes, attempts = part.graph.nodes, []
    rounds = any(qdq.is_qdq(node) or fused.is_fused(node) for node in nodes)
    wide = any(_is_heavy(x) and value_of(x).dtype == torch.float32 for x in nodes)
    for name in engine.narrower(part) if rounds and wide and not engine.precision else ():
        risk = functools.partial(_risk, part, DTYPES[name], everywhere)
        # bfloat16 rounds nearly as much as int8 does, and could pass for chance.
        rounding = Rounding(harmless=_HARMLESS, by_chance=name == "float16")
        narrow = dataclasses.replace(engine, precision=name)  # type: ignore[type-var]
        attempts.append(Attempt(make(narrow), rounding, risk, name))
    own = Attempt(make(engine), as_chosen(engine.precision))
    return Checked(part, engine.name, [*attempts, own])


def in_float16(program: Program, part: GraphModule, count: int) -> Attempt:
    """A program that holds the graph's last `count` results in float16."""
    risk = functools.partial(_overflow, part, set(results_of(part)[-count:]))
    return Attempt(program, Rounding(harmless=_HARMLESS), risk, "a cache of float16")


def as_chosen(precision: str | None) -> Rounding:
    """An engine may also add up in the type that the user chose."""
    dtype = narrowed(precision)
    return Rounding(dtype, -20 * math.log10(8 * torch.finfo(dtype).eps)) if dtype else Rounding()


def _is_heavy(node: Node) -> bool:
    return is_product(node) or role_of(node) == "attention" or fused.is_fused(node)


def _risk(
    part: GraphModule, dtype: torch.dtype, everywhere: bool, inputs: Sequence[Tensor]
) -> str | None:
    """What would go wrong on later inputs, although these may pass the check."""
    if everywhere and (node := next(filter(_counts_in_floats, part.graph.nodes), None)):
        return f"{describe(node)} turns integers into floats, which must keep their digits"
    if dtype != torch.float16:
        return None
    return _overflow(part, set(part.graph.nodes) if everywhere else _stored(part), inputs)


def _counts_in_floats(node: Node) -> bool:
    """As positions do, of which 16 bits hold a few hundred or thousand."""
    if not (is_float(node) and (is_pointwise(node) or op_of(node) in _CONVERSIONS)):
        return False
    operands = [value_of(x) for x in node.all_input_nodes]
    if op_of(node) in (aten.arange, aten.linspace):
        return bool(operands)
    return any(getattr(x, "dtype", None) in (torch.int32, torch.int64) for x in operands)


def _stored(part: GraphModule) -> set[Node]:
    """Products' operands and results, and sums with a residual."""
    heavy = list(filter(_is_heavy, part.graph.nodes))
    operands = (x for node in heavy for x in node.args[:3] if not qdq.is_qdq(x))
    sums = {node for node in part.graph.nodes if role_of(node) == "add"}
    return {*heavy, *filter(is_float, operands), *(sums - masked_scores(part.graph))}


@torch.no_grad()
def _overflow(part: GraphModule, stored: set[Node], inputs: Sequence[Tensor]) -> str | None:
    peaks = dict[Node, Tensor]()

    def step(node: Node, args: Sequence[Runtime], compute: Function) -> Runtime:
        value = compute(*args)
        if node in stored and is_float(node) and value.numel():
            sizes = value.abs()
            peaks[node] = sizes.where(sizes < _MASKED, 0).max()
        return value

    run(part, inputs, step)
    large = (x for x, peak in peaks.items() if peak * _HEADROOM > torch.finfo(torch.float16).max)
    if node := next(large, None):
        return f"{describe(node)} reaches {float(peaks[node]):.3g}, too near to its largest value"
    return None
