"""A target as a torchao Quantizer."""

import copy
import math
import traceback

import torch
from torch.fx import GraphModule, Node

from qfx.bridges import KEY
from qfx.errors import Error, require
from qfx.ir.analysis import shapes
from qfx.ir.analysis.mutation import remove_local_mutation
from qfx.ir.analysis.origin import describe
from qfx.ir.edit import (
    add_call,
    add_constant,
    arguments,
    attribute,
    constant_of,
    is_mutation,
    nodes_in,
    operand,
    replace,
    schema_of,
    value_of,
)
from qfx.ir.numbers.annotations import annotation_of, groups_of, input_edges, output_point
from qfx.ir.numbers.spec import Spec
from qfx.ir.types import Handle
from qfx.passes import Annotate, ShareObservers
from qfx.passes.quantize.annotate import Exclude, patterns_of
from qfx.passes.rewrite.canonicalize import respell
from qfx.passes.rewrite.sequences import rewrites
from qfx.targets import Target, get_target

require("torchao", "qfx.Quantizer")

from torchao.quantization.pt2e import quantize_pt2e  # noqa: E402
from torchao.quantization.pt2e import quantizer as ao  # noqa: E402

from qfx.bridges.observers import their_spec  # noqa: E402

aten = torch.ops.aten
_TORCHAOS_EPS = 1e-5
# `prepare_qat_pt2e` trains these as one with a batch norm, and `convert_pt2e` folds it.
_FOLDED = (
    aten.conv1d.default,
    aten.conv2d.default,
    aten.conv_transpose1d.default,
    aten.conv_transpose2d.input,
)


class Quantizer(ao.Quantizer):
    """A torchao `Quantizer` that follows a target, for `prepare_pt2e` and `prepare_qat_pt2e`.

    Nodes that have one of torchao's annotations already keep it.

    Args:
        target: A `Target`, or a preset's name.
        exclude: Modules to keep in float, by name, glob or type.
    """

    def __init__(self, target: Target | str = "cpu", *, exclude: Exclude = ()) -> None:
        self.target, self.exclude = get_target(target), patterns_of(exclude)
        if self.target.rules.every_op or self.target.fixed_point or self.target.bias:
            raise Error(
                f"The target {self.target.name!r} sets scales and biases across the whole graph "
                "after calibration, which torchao's flow cannot. Use `qfx.quantize` for it."
            )
        specs = self.target.activation, self.target.weight, self.target.embedding
        if any(x and (x.block_size or x.format.packed or not x.format.integer) for x in specs):
            raise Error(
                f"The target {self.target.name!r} has FP8, 4 bits or blocks, which torchao's Q/DQ "
                "ops would round differently. Use `qfx.quantize` for it."
            )

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        """The target's rewrites fold weights, so a graph that is to be trained gets none."""
        if _training():
            _keep_eps(model)
        marked = any(KEY in node.meta for node in model.graph.nodes)
        if not (_training() or marked) and remove_local_mutation(model.graph):
            for step in rewrites(self.target, reorder=False):  # Reports could not tell.
                step(model)
            model.recompile()
        return model

    def annotate(self, model: GraphModule) -> GraphModule:
        training = _training()
        shapes.complete(model)
        nodes = {node.name: node for node in model.graph.nodes}
        sketch, ends = _sketch(model, training)
        Annotate(self.target, exclude=self.exclude).run(sketch)
        ShareObservers().run(sketch)
        ours = {node.name: node for node in sketch.graph.nodes}
        taken = {
            name for name, node in nodes.items() if getattr(node.meta.get(KEY), "_annotated", False)
        }
        leaders: dict[object, Handle] = {}

        def spec_for(edge: Handle, node: Node, x: Node, spec: Spec) -> Handle:
            # Fusing for training moves nodes, and a shared spec must come after its leader. There,
            # only a node's own edges name each other, and torchao joins the edges of one tensor.
            key = groups_of(x)[spec], node if training else None
            if leaders.setdefault(key, edge) != edge:
                return ao.SharedQuantizationSpec(leaders[key])
            weight, exact = constant_of(x) is not None, not self.target.rules.roomy_grids
            return their_spec(spec, describe(x), weight=weight, training=training, exact=exact)

        for name, node in nodes.items():
            twin, result = ours.get(name), ours.get(ends.get(name, name))
            if name in taken or result is None or not annotation_of(result):
                continue
            inputs, specs = dict[Node, Handle](), dict[Node, Spec]()
            for at, index, spec in input_edges(twin) if twin else ():
                x = nodes_in(node.args[at])[index]
                if specs.setdefault(x, spec) != spec:  # torchao has one spec for each operand.
                    node.update_arg(at, clone := add_call(node, aten.clone.default, x))
                    clone.meta["val"], x = value_of(x), clone
                if x not in inputs:
                    inputs[x] = spec_for((x, node), node, nodes_in(result.args[at])[index], spec)
            point = None if name in ends.values() else output_point(result)
            output = point and spec_for(node, node, *point)
            node.meta[KEY] = ao.QuantizationAnnotation(inputs, output, training, _annotated=True)
        return model

    def validate(self, model: GraphModule) -> None:
        """`annotate` has raised an error already, if there was nothing to quantize."""


def _training() -> bool:
    """torchao does not tell a quantizer which of its two flows is calling."""
    flow = quantize_pt2e.prepare_qat_pt2e.__code__
    return any(frame.f_code is flow for frame, _ in traceback.walk_stack(None))


def _keep_eps(model: GraphModule) -> None:
    """batch_norm(x, mean, var, eps)  →  batch_norm(k × x, k × mean, k² × var, k² × eps)

    torchao gives every batch norm its own eps, and this `k` makes that the right one.
    """
    scaled: dict[object, Node] = {}
    for norm in model.graph.find_nodes(op="call_function", target=aten.batch_norm.default):
        given = arguments(norm)
        if not (eps := given["eps"]) or eps == _TORCHAOS_EPS:
            continue
        factor = math.sqrt(_TORCHAOS_EPS / eps)
        given["input"] = add_call(norm, aten.mul.Tensor, given["input"], factor)
        for name, power in (("running_mean", 1), ("running_var", 2)):
            if (old := given[name]) and old.target not in scaled:
                new = attribute(model, old) * factor**power  # The model shares the old one.
                scaled[old.target] = add_constant(norm, f"{old.target}_scaled", new, buffer=True)
            given[name] = old and scaled[old.target]
        norm.args, norm.kwargs = tuple((given | {"eps": _TORCHAOS_EPS}).values()), {}
    model.recompile()


def _sketch(model: GraphModule, training: bool) -> tuple[GraphModule, dict[str, str]]:
    """The graph as it will be lowered, only to be read, and the conv before each folded norm."""
    sketch, ends = GraphModule(model, copy.deepcopy(model.graph)), {}
    sketch.meta = dict(model.meta)
    for node in list(sketch.graph.nodes):
        if is_mutation(node) and operand(node).op != "get_attr":
            schema = schema_of(node)
            packet = getattr(aten, schema.name.split("::")[1].removesuffix("_"), None)
            node.target = getattr(packet, schema.overload_name or "default", node.target)
        elif training and node.target is aten.batch_norm.default:
            conv = operand(node)
            if conv.target in _FOLDED and len(conv.users) == 1:
                ends[node.name] = conv.name
                replace(node, conv)
    respell(sketch)
    return sketch, ends
