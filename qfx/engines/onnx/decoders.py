"""A decoder's ONNX model, with the inputs that the GenAI libraries' pipelines give it.

(input_ids, attention_mask, position_ids, past_key_values.N.key, …) → logits, present.N.key, …
"""

import dataclasses
from collections.abc import Mapping

import onnx
from onnx import TensorProto, helper

from qfx.engines.onnx.names import rename
from qfx.ir.calls.signature import Signature

IDS, MASK, POSITIONS = "input_ids", "attention_mask", "position_ids"
PAST, PRESENT = "past_key_values.%d.", "present.%d."
_PREFIX, _END = "pipeline/", 2**63 - 1


def for_pipelines(model: onnx.ModelProto, signature: Signature, made: Mapping[str, str]) -> None:
    """`made` has the inputs that are to be computed: the "old" or "new" mask, or each "place"."""
    names: dict[str | int, str] = {name: _PREFIX + name for name in made} | {0: "logits"}
    first = len(model.graph.output) - len(signature.state)
    for n, (i, _) in enumerate(signature.state):
        layer, kind = n // 2, ("key", "value")[n % 2]
        names |= {signature.inputs[i].name: PAST % layer + kind, first + n: PRESENT % layer + kind}
    rename(graph := model.graph, dataclasses.replace(signature, file_names=names))
    nodes, given = list[onnx.NodeProto](), {x.name: x for x in graph.input}

    def add(op: str, *inputs: str, name: str = "", **attributes: object) -> str:
        name = name or f"{_PREFIX}{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, [name], name, **attributes))  # type: ignore[arg-type]
        return name

    def number(value: int, rank: int = 1) -> str:
        return add("Constant", value=helper.make_tensor("", TensorProto.INT64, [1] * rank, [value]))

    count = add("Gather", add("Shape", IDS), number(1, 0))
    cut = add("Neg", add("Unsqueeze", count, number(0)))
    for name, kind in made.items():
        if kind == "place":
            result = add("Range", number(0, 0), count, number(1, 0))
        else:
            ends = (number(0), cut) if kind == "old" else (cut, number(_END))
            result = add("Slice", MASK, *ends, number(1))
        add(
            "Cast", result, name=_PREFIX + name, to=given[_PREFIX + name].type.tensor_type.elem_type
        )
        graph.input.remove(given[_PREFIX + name])
    rows = given[IDS].type.tensor_type.shape.dim[0].dim_param
    mask = helper.make_tensor_value_info(MASK, TensorProto.INT64, [rows, "total_sequence_length"])
    graph.input.insert(1, mask)
    for node in reversed(nodes):
        graph.node.insert(0, node)
