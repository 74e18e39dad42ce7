"""A smoothed weight that takes no memory of its own while it waits to be quantized."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from qfx.ir import private
from qfx.ir.types import Anything, Function


class Quotient(Tensor):
    """`weight / factors`, computed each time that it is read."""

    weight: Tensor
    factors: Tensor

    def __new__(cls, weight: Tensor, factors: Tensor) -> "Quotient":
        own = private.wrapper_subclass(cls, weight.shape, dtype=weight.dtype, device=weight.device)
        own.weight, own.factors = weight, factors
        return own

    def computed(self) -> Tensor:
        return self.weight / self.factors

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Function, _: object, args: Sequence[Anything], kwargs: Mapping[str, object] = {}
    ) -> object:
        if op is torch.ops.aten.detach.default:
            return cls(args[0].weight, args[0].factors)
        args, kwargs = private.tree_map_only(cls, cls.computed, (args, kwargs))
        return op(*args, **kwargs)


def settle(graph: nn.Module) -> None:
    """Store each one that is left as an ordinary tensor."""
    for module in graph.modules():
        for name, x in list(module.named_parameters(recurse=False)):
            if isinstance(x, Quotient):
                setattr(module, name, nn.Parameter(x.computed(), requires_grad=False))
