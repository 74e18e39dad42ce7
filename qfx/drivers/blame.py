"""How much of the outputs' error each op causes, from one pass forward and one back.

A small error `e` in an op's result costs the square of `e · g`, where `g` is the gradient of a
random probe of the outputs. All those gradients come from one pass back.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from qfx.data.calls import Call
from qfx.drivers.simulation import Simulation, Specs, result_of
from qfx.ir.numbers.target import Repair
from qfx.ir.types import Function, Runtime

Blame = dict[Repair | None, float]
"""An op's error as it is, and after each repair that it can have."""


def blame(
    simulation: Simulation,
    calls: Sequence[Call],
    options: Mapping[Node, Mapping[Repair, Specs]],
    probed: Callable[[Call, object], Tensor],
) -> dict[Node, Blame]:
    """`probed` gives the sum of a result's products with its probes.

    Where there are no gradients, each op's own relative error stands in.
    """
    through, local = (
        {op: Blame.fromkeys([None, *own], 0.0) for op, own in options.items()} for _ in range(2)
    )

    def step(node: Node, args: Sequence[Runtime], compute: Function) -> Runtime:
        if node not in options:
            return args[0] if node.op == "call_module" else compute(*args)
        result = compute(*simulation.uncorrected(node, list(args)))
        if not torch.is_tensor(result):
            return result
        ways: dict[Repair | None, Specs | None] = {None: None}
        ways.update((key, x) for key, x in options[node].items() if key is not Repair.FLOAT)
        with torch.no_grad():
            errors = {k: simulation.op(node, args, compute, x) - result for k, x in ways.items()}
            for key, error in errors.items():
                local[node][key] += _relative(error, result)

        def note(gradient: Tensor) -> None:
            for key, error in errors.items():
                through[node][key] += _cost(gradient, error)

        (result := result + zero).register_hook(note)
        return result

    with torch.inference_mode(False), torch.enable_grad(), contextlib.suppress(RuntimeError):
        zero = torch.zeros((), requires_grad=True)
        for call in (call.map(torch.clone) for call in calls):
            torch.autograd.grad(probed(call, result_of(simulation.graph, call, step)), zero)
    return through if any(one[None] for one in through.values()) else local


def _relative(error: Tensor, x: Tensor) -> float:
    """The mean over the rows, so that a huge one does not hide the others."""
    powers = [torch.atleast_1d(y).float().square().sum(-1) for y in (error, x)]
    return float((powers[0] / powers[1]).nan_to_num(0, 0, 0).mean().nan_to_num(0))


def _cost(gradient: Tensor, error: Tensor) -> float:
    """Errors may be independent in each row, or alike in all of a sample. This takes the mean."""
    rows = torch.atleast_2d(gradient.float() * error.float()).nan_to_num(0, 0, 0).sum(-1)
    samples = rows.flatten(1).sum(1) if rows.ndim > 1 else rows
    return float(rows.square().sum() + samples.square().sum()) / 2
