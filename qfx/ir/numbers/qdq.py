"""The quantize (Q) and dequantize (DQ) ops: PyTorch's decomposed ones, and those of `blocks`."""

import torch
from torch.fx import Node

from qfx.ir import private  # noqa: F401  It registers the ops.
from qfx.ir.edit import arguments
from qfx.ir.numbers import blocks
from qfx.ir.numbers.formats import Format, format_of

_ops = torch.ops.quantized_decomposed
Q = _ops.quantize_per_tensor.default
DQ = _ops.dequantize_per_tensor.default
Q_PER_CHANNEL = _ops.quantize_per_channel.default
DQ_PER_CHANNEL = _ops.dequantize_per_channel.default
CHOOSE = _ops.choose_qparams.tensor
Q_DYNAMIC = _ops.quantize_per_tensor.tensor
DQ_DYNAMIC = _ops.dequantize_per_tensor.tensor
Q_ANY, DQ_ANY = blocks.Q, blocks.DQ
QUANTIZE = (Q, Q_PER_CHANNEL, Q_DYNAMIC, Q_ANY, _ops.quantize_per_tensor.tensor2)
DEQUANTIZE = (DQ, DQ_PER_CHANNEL, DQ_DYNAMIC, DQ_ANY, _ops.dequantize_per_tensor.tensor2)


def is_quantize(node: object) -> bool:
    return isinstance(node, Node) and node.target in QUANTIZE


def is_dequantize(node: object) -> bool:
    return isinstance(node, Node) and node.target in DEQUANTIZE


def is_qdq(node: object) -> bool:
    return is_quantize(node) or is_dequantize(node)


def format_in(node: Node) -> Format:
    """The format that a Q makes, or that a DQ reads."""
    return format_of(arguments(node)["dtype"])
