"""PyTorch's quantized tensors, which `convert_to_reference_fx` uses and export cannot trace.

    quantize_per_tensor(x, scale, zero_point, quint8).dequantize()  →  DQ(Q(x, …), …)

Scales have no values during tracing, so ops of our own stand in until the graph has its weights.
"""

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qfx.errors import Error
from qfx.ir.analysis.origin import describe, name_of
from qfx.ir.edit import add_call, add_constant, constant_of, literal, operand, readers, replace
from qfx.ir.numbers import qdq
from qfx.ir.numbers.formats import format_of
from qfx.ir.types import Function, Runtime

_library = torch.library.Library("qfx", "FRAGMENT")
_library.define(
    "quantized(Tensor x, Tensor scale, Tensor zero_point, int? axis, ScalarType dtype) -> Tensor"
)
_library.define("dequantized(Tensor x) -> Tensor")
for _name in ("qfx::quantized", "qfx::dequantized"):
    torch.library.register_fake(_name, lambda x, *_: torch.empty_like(x), lib=_library)
_QUANTIZED, _DEQUANTIZED = torch.ops.qfx.quantized.default, torch.ops.qfx.dequantized.default
STORAGE = {torch.quint8: torch.uint8, torch.qint8: torch.int8, torch.qint32: torch.int32}


def is_reference(graph: object) -> bool:
    """Whether it is a quantized graph from `torch.ao`'s FX flow, which records no shapes."""
    nodes = graph.graph.nodes if isinstance(graph, GraphModule) else ()
    packets = (qdq.Q.overloadpacket, torch.quantize_per_tensor, *qdq.QUANTIZE)
    shapeless = any(node.op == "placeholder" and "val" not in node.meta for node in nodes)
    return shapeless and any(node.target in packets for node in nodes)


def _per_channel(
    input: Tensor, scales: Tensor, zero_points: Tensor, axis: int | None, dtype: torch.dtype
) -> Tensor:
    if dtype not in STORAGE or zero_points.is_floating_point():
        raise Error(f"qfx takes no tensor of {dtype} with {zero_points.dtype} zero points.")
    return _QUANTIZED(input, scales, zero_points, axis, STORAGE[dtype])


def _per_tensor(input: Tensor, scale: Runtime, zero_point: Runtime, dtype: torch.dtype) -> Tensor:
    scale, zero_point = (x if torch.is_tensor(x) else torch.tensor(x) for x in (scale, zero_point))
    return _per_channel(input, scale, zero_point, None, dtype)


STAND_INS: dict[object, Function] = {
    torch.quantize_per_tensor: _per_tensor,
    torch.quantize_per_channel: _per_channel,
    torch.dequantize: _DEQUANTIZED,
    Tensor.dequantize: _DEQUANTIZED,
}


def restore(module: GraphModule) -> None:
    """Put Q and DQ ops in place of the stand-ins."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=_QUANTIZED):
        users = readers(node)
        if any(user.target is not _DEQUANTIZED for user in users):
            raise Error(
                f"The quantized tensor from {describe(node)} is returned or computed on. qfx takes "
                "one only if it is dequantized next, as `convert_to_reference_fx` has it."
            )
        q, dq, parameters = _rounding(node)
        rounded = add_call(node, q, node.args[0], *parameters)
        for user in users:
            replace(user, add_call(user, dq, rounded, *parameters))
        replace(node, rounded)
    for node in graph.find_nodes(op="call_function", target=_DEQUANTIZED):
        replace(node, add_call(node, torch.ops.aten.to.dtype, node.args[0], torch.float32))


def _rounding(node: Node) -> tuple[Function, Function, list[Runtime]]:
    scale, zero_point = _value(operand(node, 1)), _value(operand(node, 2))
    axis, dtype = literal(node, 3), literal(node, 4)
    if scale is None or zero_point is None:
        raise Error(f"The scale or zero point of {describe(node)} is computed. Make it a buffer.")
    limits = [format_of(dtype).min, format_of(dtype).max, dtype]
    if axis is None:
        return qdq.Q, qdq.DQ, [float(scale), int(zero_point), *limits]
    tensors = {"scale": scale.float(), "zero_point": zero_point.long()}
    names = [add_constant(node, f"{name_of(node)}.{k}", x, buffer=True) for k, x in tensors.items()]
    return qdq.Q_PER_CHANNEL, qdq.DQ_PER_CHANNEL, [*names, axis, *limits]


def _value(node: Node) -> Tensor | None:
    aten = torch.ops.aten
    while node.target in (aten.lift_fresh_copy.default, aten.detach_.default, aten.detach.default):
        node = operand(node)
    return constant_of(node)
