"""Float work in 16 bits, where it reads or writes much."""

import dataclasses
import math
import operator

import torch
from torch.fx import GraphModule, Node

from qfx.errors import Error
from qfx.ir.analysis.shapes import inferred
from qfx.ir.edit import (
    add_call,
    arguments,
    constant_of,
    is_float,
    op_of,
    operand,
    reachable,
    value_of,
)
from qfx.ir.numbers import fused
from qfx.ir.roles import is_product, role_of
from qfx.passes.base import Pass
from qfx.passes.fuse.edits import call, constant, moves_values

aten = torch.ops.aten
_CAST = aten._to_copy.default
_PIECES = (aten.unbind, aten.split, aten.split_with_sizes, aten.chunk, aten.expand)


@dataclasses.dataclass(frozen=True)
class NarrowFloats(Pass):
    """layer → norm → layer   →   layer in float16 → float32 → norm → float16 → layer

    Fused ops, attention and float layers take and give 16 bits in place of float32. The ops between
    them still compute in float32, so positions, masks and sums lose nothing, and a compiler merges
    the casts into those. The last fused layer before an output keeps float32.

    Attributes:
        dtype: `torch.float16` or `torch.bfloat16`.
    """

    dtype: torch.dtype = torch.float16

    precedes = ("observed",)

    def __post_init__(self) -> None:
        if self.dtype not in (torch.float16, torch.bfloat16):
            raise Error(f"NarrowFloats takes torch.float16 or torch.bfloat16, not {self.dtype!r}.")

    def run(self, graph: GraphModule) -> bool:
        heavy = [node for node in graph.graph.nodes if _is_heavy(node)]
        sources = (x for node in heavy for x in node.all_input_nodes)
        early, narrow = reachable(sources, lambda x: x.all_input_nodes), dict[Node, Node]()
        for node in heavy:
            before, mask = value_of(node).dtype, arguments(node).get("attn_mask")
            for name in _operands(node):
                x = arguments(node)[name]
                if x and value_of(x).dtype == torch.float32:
                    own = self._mask(x, node) if name == "attn_mask" else self._of(x, narrow, node)
                    node.update_arg(list(arguments(node)).index(name), own)
            if fused.is_fused(node) and before == torch.float32 and node in early:
                options = dataclasses.replace(fused.epilogue_of(node), dtype=self.dtype)
                node.update_arg(len(node.args) - 1, str(options))
            if value_of(inferred(node, node)).dtype != before:
                users, after = list(node.users), node.next
                result = _zeros_if_blind(node, mask, after) if mask else node
                narrow[wide := call(after, _CAST, result, dtype=before)] = result
                for user in users:
                    user.replace_input_with(node, wide)
        return bool(heavy)

    def _of(self, x: Node, narrow: dict[Node, Node], user: Node) -> Node:
        """A tensor in 16 bits. A view of one that has been cast is taken again, with no copy."""
        if x in narrow:
            return narrow[x]
        if (tensor := constant_of(x)) is not None:
            narrow[x] = constant(user, "narrow", tensor.to(self.dtype))
        elif _is_view(x):
            assert callable(x.target)
            base = self._of(operand(x), narrow, user)
            narrow[x] = inferred(add_call(user, x.target, base, *x.args[1:], **x.kwargs), user)
        else:
            narrow[x] = call(user, _CAST, x, dtype=self.dtype)
        return narrow[x]

    def _mask(self, mask: Node, user: Node) -> Node:
        """The lowest float32 must not become -inf, with which a whole row means another thing."""
        finite = call(user, aten.clamp.default, mask, torch.finfo(self.dtype).min)
        kept = call(user, aten.where.self, call(user, aten.isinf.default, mask), mask, finite)
        return call(user, _CAST, kept, dtype=self.dtype)


def _zeros_if_blind(attention: Node, mask: Node, before: Node) -> Node:
    """A query that sees no key gives zeros in float32, but their mean in cuDNN's 16-bit kernel."""
    seen = call(before, aten.ne.Scalar, mask, -math.inf) if is_float(mask) else mask
    blind = call(before, aten.logical_not.default, call(before, aten.any.dim, seen, -1, True))
    return call(before, aten.masked_fill.Scalar, attention, blind, 0)


def _is_heavy(node: Node) -> bool:
    plain = is_product(node) or role_of(node) == "attention"
    return fused.is_fused(node) or (
        plain and value_of(node).dtype == torch.float32 and _is_wide(node)
    )


def _is_wide(node: Node) -> bool:
    """A product of few terms takes no time, and often makes angles or coordinates."""
    return role_of(node) not in ("linear", "matmul") or not (
        isinstance(depth := value_of(node.args[0]).shape[-1], int) and depth < 16
    )


def _operands(node: Node) -> list[str]:
    if node.target is fused.LAYER:
        return ["input", "residual"]
    if node.target in (fused.NORM, fused.EXPERTS):
        return ["input"]
    if node.target is fused.ATTENTION:
        return ["query", "key", "value"]
    return [name for name, x in arguments(node).items() if is_float(x)]


def _is_view(x: Node) -> bool:
    if x.target is operator.getitem:
        return op_of(operand(x)) in _PIECES
    return moves_values(x) or op_of(x) in _PIECES
