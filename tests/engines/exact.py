"""Graphs that every engine must compute to the last bit."""

import copy
import math

from qfx.ir.edit import constant_of
from qfx.ir.numbers import qdq
from qfx.ir.roles import WEIGHTED, role_of


def without_float_error(graph):
    """A copy whose scales are powers of two, and whose biases are whole steps of their sums.

    With other scales, the order of a float sum decides some value that lies next to a tie. In a
    deep network that one step makes others round differently, until two right results are as far
    from each other as from the float model. Here every sum is exact in any order.
    """
    graph = copy.deepcopy(graph)
    for node in graph.graph.nodes:
        if node.target in (qdq.Q, qdq.DQ):
            node.update_arg(1, 2.0 ** round(math.log2(node.args[1])))
        elif node.target is qdq.DQ_PER_CHANNEL:
            constant_of(node.args[1]).log2_().round_().exp2_()
        elif role_of(node) in WEIGHTED:
            x, weight, bias = node.args[:3]
            step = x.args[1] * constant_of(weight.args[1])
            constant_of(bias).data.div_(step).round_().mul_(step)
    graph.recompile()
    return graph
