"""How much of an output's error each op causes, from one pass forward and one back.

A small error `e` in a tensor changes the outputs by `J e`. Its cost is the square of `e · g`, where
`g` is the gradient of a random probe of the outputs, and all of those come from one pass back.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from qfx.data.calls import Call
from qfx.drivers.simulation import Simulation, Specs, is_correctable, result_of
from qfx.ir.types import Function, Runtime


class Blame(NamedTuple):
    """An op's error, by its cause.

    Attributes:
        per_token: From its input, if that had a scale for each token.
        centred: From its weight, if its bias were corrected.
    """

    activation: float = 0.0
    per_token: float = 0.0
    weight: float = 0.0
    centred: float = 0.0


def blame(
    simulation: Simulation,
    calls: Sequence[Call],
    per_token: Mapping[Node, Specs],
    probed: Callable[[Call, object], Tensor],
) -> dict[Node, Blame]:
    """`probed` gives the sum of a result's products with its probes.

    Where there are no gradients, each tensor's own relative error stands in.
    """
    through, local = (collections.defaultdict[tuple[Node, str], float](float) for _ in range(2))
    ops, zero = set(simulation.ops), torch.zeros((), requires_grad=True)

    def watched(x: Tensor, op: Node, errors: Mapping[str, Tensor]) -> Tensor:
        def note(gradient: Tensor) -> None:
            for cause, error in errors.items():
                through[op, cause] += _cost(gradient, error)

        for cause, error in errors.items():
            local[op, cause] += float(error.norm() / x.detach().norm().clamp(min=1e-30)) ** 2
        (x := x + zero).register_hook(note)
        return x

    def operand(op: Node, call: Node, x: Tensor) -> Tensor:
        if simulation.is_weight(call):
            return x
        exact, specs = x.detach(), {"activation": None, "per_token": per_token.get(op, Specs())}
        rounded = functools.partial(simulation.rounded, call, exact, op)
        return watched(x, op, {cause: rounded(one) - exact for cause, one in specs.items()})

    def step(node: Node, args: Sequence[Runtime], compute: Function) -> Runtime:
        if node not in ops:
            return args[0] if node.op == "call_module" else compute(*args)
        args = simulation.uncorrected(node, list(args))
        result = compute(*simulation.map(node, args, functools.partial(operand, node)))
        weights = [x for x in node.all_input_nodes if x in simulation.observers]
        if not any(map(simulation.is_weight, weights)) or not torch.is_tensor(result):
            return result
        with torch.no_grad():
            rounded = simulation.map(
                node,
                args,
                lambda c, x: simulation.rounded(c, x, node) if simulation.is_weight(c) else x,
            )
            error = compute(*rounded) - result
            mean = error.reshape(-1, error.shape[-1]).mean(0) if is_correctable(node) else 0
        return watched(result, node, {"weight": error, "centred": error - mean})

    with torch.inference_mode(False), torch.enable_grad(), contextlib.suppress(RuntimeError):
        for call in (call.map(torch.clone) for call in calls):
            torch.autograd.grad(probed(call, result_of(simulation.graph, call, step)), zero)
    found = through if any(through.values()) else local
    return {op: Blame(*(found[op, cause] for cause in Blame._fields)) for op in simulation.ops}


def _cost(gradient: Tensor, error: Tensor) -> float:
    """Errors may be independent in each row, or alike in all of a sample. This takes the mean."""
    products = torch.atleast_2d(gradient.float() * error.float()).nan_to_num(0, 0, 0).sum(-1)
    return (
        float(products.square().sum() + products.reshape(len(products), -1).sum(1).square().sum())
        / 2
    )
