"""Reading and replacing the weight and bias of a conv or linear layer."""

from torch import Tensor
from torch.fx import Node

from qfx.ir.edit import add_constant, constant_of, operand


def constant_parameters(layer: Node) -> tuple[Tensor, Tensor | None] | None:
    """A layer's weight and bias. None if either is computed at run time."""
    given = [*layer.args, None][1:3]
    weight, bias = map(constant_of, given)
    return None if weight is None or (bias is None and given[1] is not None) else (weight, bias)


def set_parameters(layer: Node, prefix: str, weight: Tensor, bias: Tensor | None) -> None:
    """The tensors are stored under new names, so other users of the old ones are not affected."""
    for position, name, tensor in ((1, "weight", weight), (2, "bias", bias)):
        if tensor is not None:
            layer.update_arg(position, add_constant(layer, f"{prefix}_{name}".lstrip("."), tensor))


def folded_prefix(layer: Node) -> str:
    """Folded parameters are stored in the module that holds the layer's weight."""
    return str(operand(layer, 1).target).rpartition(".")[0] + ".folded"
