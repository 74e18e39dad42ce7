"""A scale for each token, written in ops for which every engine has kernels.

    linear(x, w, b)  →  linear(DQ(Q(x / s)), w) × s + b,  where s = max |x| in each row

The Q's own scale is then fixed, so an engine runs the layer as it does any other quantized one.
"""

import functools

import torch
from torch.fx import Node

from qfx.errors import Error
from qfx.ir.analysis.origin import describe
from qfx.ir.edit import add_call, operand, value_of
from qfx.ir.numbers.grid import Grid
from qfx.ir.numbers.pairs import add_dequantize, add_parameters
from qfx.ir.numbers.spec import Spec
from qfx.ir.roles import WEIGHTED, is_product, role_of

aten = torch.ops.aten


def unit_grid(spec: Spec) -> Grid:
    """From -1 to 1."""
    zero = 0 if spec.format.signed else (spec.qmin + spec.qmax + 1) // 2
    return Grid.for_spec(spec, torch.tensor(1 / (spec.qmax - zero)), torch.tensor(zero))


def axes_of(layer: Node) -> list[int]:
    """Those that share a scale. A conv mixes all of a sample, so that is its token."""
    convolves = str(role_of(layer)).startswith("conv")
    return list(range(1 - value_of(layer.args[1]).ndim, 0)) if convolves else [-1]


def fake_quantize(x: torch.Tensor, spec: Spec, layer: Node) -> torch.Tensor:
    scale = x.abs().amax(axes_of(layer), keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)
    return unit_grid(spec).fake_quantize(x / scale) * scale


def insert(observer: Node, spec: Spec) -> None:
    """Put this form in the place of an observer's call."""
    x, grid = operand(observer), unit_grid(spec)
    observer.meta["nn_module_stack"] = x.meta.get("nn_module_stack", {})
    call = functools.partial(add_call, observer)

    @functools.cache
    def scaled(*axes: int) -> tuple[Node, Node]:
        scale = call(aten.amax.default, call(aten.abs.default, x), list(axes), True)
        scale = call(aten.clamp_min.default, scale, torch.finfo(value_of(x).dtype).tiny)
        parameters = add_parameters(observer, x.name, grid)
        rounded = call(grid.ops[0], call(aten.div.Tensor, x, scale), *parameters)
        return add_dequantize(observer, x.name, rounded, grid, parameters, value_of(x)), scale

    for layer in list(observer.users):
        takes = is_product(layer) and layer.args[0] is observer and observer not in layer.args[1:]
        if not takes or value_of(layer.args[1]).ndim < 2:
            raise Error(
                f"{describe(layer)} cannot take a scale for each token, which is for the first "
                "operand of a conv, linear or matmul. Give it another Spec."
            )
        rounded, scale = scaled(*axes_of(layer))
        layer.update_arg(0, rounded)
        _rescale(layer, scale)
    observer.graph.erase_node(observer)


def _rescale(layer: Node, scale: Node) -> None:
    users, bias = list(layer.users), layer.args[2] if role_of(layer) in WEIGHTED else None
    call = functools.partial(add_call, layer.next)
    added = [call(aten.mul.Tensor, layer, scale)]
    if bias is not None:
        layer.update_arg(2, None)
        if (spatial := len(axes_of(layer)) - 1) > 0:
            added.append(bias := call(aten.reshape.default, bias, [-1, *[1] * spatial]))
        added.append(call(aten.add.Tensor, added[0], bias))
    for node in added:
        node.meta["nn_module_stack"] = layer.meta.get("nn_module_stack", {})
    added[-1].meta["val"] = value_of(layer)
    for user in users:
        user.replace_input_with(layer, added[-1])
