"""Letting a torchao Quantizer annotate our graph."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

import torch
from torch import nn
from torch.fx import GraphModule, Node

from qfx.bridges import KEY
from qfx.errors import Error, require, summary
from qfx.ir import private
from qfx.ir.analysis.origin import class_name, describe, op_name, select
from qfx.ir.edit import attribute, is_float, nodes_in, operand, prune, replace, store, value_of
from qfx.ir.numbers.annotations import (
    Annotation,
    Group,
    by_hand,
    points,
    set_annotation,
    set_reason,
)
from qfx.ir.numbers.reasons import Cause, Reason
from qfx.ir.roles import WEIGHTED, role_of
from qfx.ir.state import State
from qfx.ir.types import Handle
from qfx.ir.verify import verify
from qfx.passes.base import Pass
from qfx.passes.quantize.annotate import Exclude, NothingToQuantize, patterns_of
from qfx.passes.rewrite.canonicalize import respell
from qfx.passes.rewrite.fold_batch_norm import FoldBatchNorm

require("torchao", "A quantizer as `target`")

from torchao.quantization.pt2e import prepare as ao  # noqa: E402

from qfx.bridges import groups, marks  # noqa: E402

Observers = Mapping[Node | tuple[Node, Node], Handle]
_LOOPS = ("scan", "while_loop")


@dataclasses.dataclass(frozen=True)
class AnnotateWith(Pass):
    """Folds batch norms, has a quantizer annotate the graph, and makes its annotations ours.

    The quantizer sees the ops as export wrote them, since its patterns are made of those. Nodes
    that are excluded, or annotated with `qfx.annotate`, do not get what it asks for them.
    """

    quantizer: Handle
    exclude: Exclude = ()

    precedes = ("observed", "quantized")
    leaves = ("annotated",)

    def run(self, graph: GraphModule) -> bool:
        name = type(self.quantizer).__name__
        _as_torchao_has_it(graph)
        marks.unpack(graph)
        with _with_sources(graph):
            observers = self._observers(graph)
        verify(graph, afresh=True)
        excluded, known = select(graph, patterns_of(self.exclude)), dict[Handle, Group]()
        for node in graph.graph.nodes:
            theirs = node.meta.pop(KEY, None)
            if node in excluded:
                set_reason(
                    node, Reason(Cause.EXCLUDED, f"excluded by {excluded[node]!r}", excluded[node])
                )
            elif node.op == "call_function" and op_name(node) in _LOOPS:
                raise Error(f"{name} cannot reach into {describe(node)} here. `exclude` it.")
            elif not by_hand(node):
                try:
                    set_annotation(node, theirs and _translated(node, observers, known))
                except Error as error:
                    raise Error(
                        f"What {name} asks for {describe(node)} cannot be done. {error}"
                    ) from None
                if role_of(node) and not (theirs and theirs._annotated):
                    set_reason(node, Reason(Cause.TARGET, f"{name} leaves this op in float"))
        used = {spec for _, spec in points(graph.graph)}
        if not used:
            raise NothingToQuantize(
                f"{name} quantizes nothing in this model. Give it its settings, as with "
                "`set_global`, or exclude less."
            )
        for node, spec in points(graph.graph):
            if isinstance(spec, Group) and not used.issuperset(spec.sources):
                raise Error(
                    f"The scale of {describe(node)} is derived from a tensor that stays in float. "
                    "Exclude both, or neither."
                )
        respell(graph)
        return True

    def _observers(self, graph: GraphModule) -> Observers:
        """torchao works out which edges share, so that its rules are not written a second time."""
        quantizer = self.quantizer
        try:
            _take_over(graph, quantizer.transform_for_annotation(graph))
            quantizer.annotate(graph)
            quantizer.validate(graph)
            specs = ao._get_edge_or_node_to_qspec(graph)
            found = ao._get_obs_or_fq_map(ao._get_edge_or_node_to_group_id(specs), specs, False)
            quantizer.prepare_obs_or_fq_callback(graph, found)
        except Error:
            raise
        except Exception as error:
            raise Error(
                f"{type(quantizer).__name__} failed on this model: {summary(error)}. Check that "
                "it knows the model's ops, and that shared and derived specs name annotated edges."
            ) from error
        return found


def _as_torchao_has_it(graph: GraphModule) -> None:
    """Without the alias that capture puts before a dropout, and with batch norms folded."""
    for node in list(graph.graph.nodes):
        if node.target is torch.ops.aten.alias.default:
            if all(role_of(user) == "dropout" for user in node.users):
                replace(node, operand(node))
        elif role_of(node) in WEIGHTED and len(node.args) == 2:
            node.args = (*node.args, None)
    FoldBatchNorm().run(graph)
    for node in graph.graph.nodes:
        if role_of(node) in WEIGHTED and node.args[2:] == (None,):
            node.args = node.args[:2]
    prune(graph)
    verify(graph)


@contextlib.contextmanager
def _with_sources(graph: GraphModule) -> Iterator[None]:
    """Quantizers find ops by the function and the modules that export says they came from."""
    stacks = {n: n.meta["nn_module_stack"] for n in graph.graph.nodes if n.op == "call_function"}
    root = {"": ("", bases[0])} if (bases := State(graph).modules.get("")) else {}
    for node, stack in stacks.items():
        called = {key: x for key, x in stack.items() if x[1] not in ("", class_name(nn.Module))}
        node.meta["nn_module_stack"] = root | called
        node.meta.setdefault("torch_fn", (node.name, f"torch.{op_name(node)}"))
    yield
    for node, stack in stacks.items():
        node.meta["nn_module_stack"] = stack


def _take_over(graph: GraphModule, other: GraphModule) -> None:
    """A quantizer's transform may return a new module, and ours has the signature."""
    if other is not graph:
        for node in other.graph.find_nodes(op="get_attr"):
            node.target = store(graph, str(node.target), attribute(other, node))
        other.graph.set_codegen(private.codegen_of(graph.graph))
        graph.graph = other.graph
        verify(graph)


def _translated(node: Node, observers: Observers, known: dict[Handle, Group]) -> Annotation | None:
    def group(tensor: Node, edge: Node | tuple[Node, Node]) -> Group | None:
        observer = observers.get(edge)
        if observer is None or (observer.dtype == torch.float32):
            return None
        if not is_float(tensor):
            raise Error(f"{describe(tensor)} is not a float tensor. Leave it out.")
        return groups.group_of(observer, known)

    if any(observers.get((x, node)) is not None for x in nodes_in(dict(node.kwargs))):
        raise Error("One of the annotated tensors is a keyword argument. Leave it out.")
    edges = [
        (at, index, spec)
        for at, argument in enumerate(node.args)
        for index, x in enumerate(nodes_in(argument))
        if (spec := group(x, (x, node)))
    ]
    inputs = tuple((at, spec) for at, _, spec in edges if isinstance(node.args[at], Node))
    items = tuple(edge for edge in edges if not isinstance(node.args[edge[0]], Node))
    # Quantizers mark an op with several results, and then each result that is picked from it.
    output = group(node, node) if isinstance(value_of(node), torch.Tensor) else None
    return Annotation(inputs, output, by_hand=False, items=items) if edges or output else None
