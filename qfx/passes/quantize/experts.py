"""Experts and the layers that choose them."""

import dataclasses

import torch
from torch.fx import Graph, Node

from qfx.ir.analysis.served import is_served
from qfx.ir.edit import constant_of, is_float, operand, owner_of, reachable, readers
from qfx.ir.numbers.annotations import annotate_for_target, set_reason
from qfx.ir.numbers.formats import INT4
from qfx.ir.numbers.reasons import Cause, Reason
from qfx.ir.numbers.spec import Spec
from qfx.ir.ops.experts import EXPERTS
from qfx.ir.roles import is_lookup, is_product
from qfx.passes.quantize.weight_specs import second_operand
from qfx.targets import Target


def routers(graph: Graph) -> set[Node]:
    """The last layers before each choice. They are small, and their rounding changes experts."""
    choices = (operand(x, 2) for x in graph.find_nodes(op="call_function", target=EXPERTS))
    before = reachable(
        choices,
        lambda x: (
            ()
            if is_product(x) or is_lookup(x)
            else [y for y in x.all_input_nodes if x in readers(y)]
        ),
    )
    return {node for node in before if is_product(node) and is_float(node)}


def _as_loaders_take(spec: Spec) -> Spec:
    """For experts, transformers takes no zero point or global scale, and vLLM no FP8 alone."""
    if spec.has_global_scale:  # This has the same size.
        return Spec(dtype=INT4, symmetric=True, block_size=32, observer=spec.observer)
    if spec.format.integer and spec.format.packed:
        return dataclasses.replace(spec, dtype=INT4, symmetric=True, bounds=None)
    if spec.format.bits == 8:
        return dataclasses.replace(spec, dtype=torch.int8, symmetric=True, bounds=(-127, 127))
    return spec


def annotate_experts(node: Node, target: Target) -> None:
    if (
        target.flow != "usual"
        or "linear" not in target.anchors
        or constant_of(node.args[1]) is None
    ):
        set_reason(node, Reason(Cause.TARGET, f"the {target.name} target leaves experts in float"))
        return
    observer = "minmax" if target.weight.observer == "paired" else target.weight.observer
    weight = dataclasses.replace(target.weight, axis=0, observer=observer)
    weight = _as_loaders_take(weight) if is_served(owner_of(node)) else weight
    annotate_for_target(
        node, inputs={1: second_operand(node, dataclasses.replace(target, weight=weight))}
    )
    if target.activation:
        set_reason(node, Reason(Cause.TARGET, "engines' kernels for experts take inputs in float"))
