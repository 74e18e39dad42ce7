"""Which precisions are tried for a graph's float work."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qfx.engines.triton.gpu import Gpu
from qfx.engines.verify import Rounding
from qfx.engines.wrappers import Program
from qfx.engines.wrappers.checked import Attempt
from qfx.ir import fused, qdq
from qfx.ir.edit import is_float, value_of
from qfx.ir.masks import masked_scores
from qfx.ir.origin import describe
from qfx.ir.roles import is_product, role_of
from qfx.ir.run import run
from qfx.ir.types import Function, Runtime

_HARMLESS = 50.0  # In dB. Quantizing even the weights alone to 8 bits loses far more.
_HEADROOM = 8  # Later inputs may be larger than those that are checked.


def attempts(part: GraphModule, gpu: Gpu, make: Callable[[torch.dtype], Program]) -> list[Attempt]:
    """The fastest first. A graph in which nothing is quantized has asked for no rounding."""
    nodes, wide = part.graph.nodes, Attempt(make(torch.float32), label="float32")
    rounds = any(qdq.is_qdq(node) or fused.is_fused(node) for node in nodes)
    if not (rounds and any(_is_heavy(x) and value_of(x).dtype == torch.float32 for x in nodes)):
        return [wide]
    rounding, risk = Rounding(harmless=_HARMLESS), functools.partial(_overflow, part)
    found = [Attempt(make(torch.float16), rounding, risk, "float16")]
    if not gpu.interpreted:  # The interpreter's casts to it do not round.
        found.append(Attempt(make(torch.bfloat16), rounding, label="bfloat16"))
    return [*found, wide]


def _is_heavy(node: Node) -> bool:
    return is_product(node) or role_of(node) == "attention" or fused.is_fused(node)


@torch.no_grad()
def _overflow(part: GraphModule, inputs: Sequence[Tensor]) -> str | None:
    """Products' operands and results are stored in 16 bits, and so are sums with a residual."""
    heavy, peaks = list(filter(_is_heavy, part.graph.nodes)), dict[Node, Tensor]()
    operands = (x for node in heavy for x in node.args[:3] if not qdq.is_qdq(x))
    sums = {node for node in part.graph.nodes if role_of(node) == "add"}
    stored = {*heavy, *filter(is_float, operands), *(sums - masked_scores(part.graph))}

    def step(node: Node, args: Sequence[Runtime], compute: Function) -> Runtime:
        value = compute(*args)
        if node in stored and is_float(node) and value.numel():
            peaks[node] = value.abs().nan_to_num_(0, 0, 0).max()
        return value

    run(part, inputs, step)
    large = (x for x, peak in peaks.items() if peak * _HEADROOM > torch.finfo(torch.float16).max)
    if node := next(large, None):
        return f"{describe(node)} reaches {float(peaks[node]):.3g}, too near to its largest value"
    return None
