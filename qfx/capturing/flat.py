"""The wrapper that `torch.export` traces: it takes and returns only lists of tensors."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn

from qfx.capturing import autocast, tracing
from qfx.capturing.eval_mode import evaluating
from qfx.data.calls import Call, Parameters
from qfx.data.snapshot import Change, Snapshot, same
from qfx.ir.calls.tree import Tree
from qfx.ir.types import Anything

Invoke = Callable[[nn.Module, list[Anything], dict[str, Anything]], object]
"""Calls a model with positional and keyword arguments."""


@dataclasses.dataclass(frozen=True)
class _Run:
    """What one call of the model showed, for its `Signature`."""

    result: Tree
    state: tuple[tuple[int, int], ...]
    autocasts: list[bool]


class LostWrite(Exception):
    """The model changed an argument in a way that no graph can. The message says how."""


class Untraced(Exception):
    """Carries the model's error out of export, which would print its whole partial graph."""


class Flat(nn.Module):
    """The model as a function from flat tensors to flat tensors."""

    def __init__(self, model: nn.Module, call: Call, invoke: Invoke = tracing.call) -> None:
        super().__init__()
        self.model, self.invoke = model, invoke
        names = Parameters.of(model).positional
        self.positional = (*names, *(f"args[{i}]" for i in range(len(call.args) - len(names))))
        self.count = len(call.args)
        leaves: list[tuple[str, torch.Tensor]] = []
        given = dict(zip(self.positional, call.args, strict=False)) | call.kwargs
        self.arguments = {name: Tree.of(item, name, leaves) for name, item in given.items()}
        # A closure, because export restores the module's attributes and rejects tensors in them.
        tensors, runs = [x for _, x in leaves], list[_Run]()
        self.names = [name for name, _ in leaves]
        self.example, self.runs = lambda: tensors, lambda: runs

    def build(self, tensors: Sequence[torch.Tensor]) -> dict[str, object]:
        """The model's arguments by name, with these tensors in them."""
        remaining = iter(tensors)
        return {name: tree.build(remaining) for name, tree in self.arguments.items()}

    def eagerly(self, tensors: Sequence[torch.Tensor]) -> list[object]:
        """Run on copies in eval mode, and leave the random number generator as it was."""
        with evaluating(self), torch.random.fork_rng(devices=[]):
            return self([x.clone() for x in tensors])

    def forward(self, tensors: list[torch.Tensor]) -> list[object]:
        items = list(self.build(tensors).items())
        args = [item for _, item in items[: self.count]]
        leaves: list[tuple[str, object]] = []
        with Snapshot(dict(items)) as arguments:
            try:
                result = self.invoke(self.model, args, dict(items[self.count :]))
            except RuntimeError as error:
                if torch.compiler.is_exporting():
                    raise Untraced from error
                raise
            tree, changes = Tree.of(result, "The model's result", leaves), arguments.changes()
        outputs, state = [output for _, output in leaves], []
        inputs = {id(x): i for i, x in enumerate(tensors)}
        places = {id(x): i for i, x in enumerate(outputs)}
        for change in changes:
            for index, new in _replaced(change, inputs):
                if places.setdefault(id(new), len(outputs)) == len(outputs):
                    outputs.append(new)
                state.append((index, places[id(new)]))
        self.runs().append(_Run(tree, tuple(state), autocast.erase_blocks()))
        return outputs


def _replaced(change: Change, inputs: dict[int, int]) -> Iterator[tuple[int, torch.Tensor]]:
    """Each input that the model replaced, with the new tensor. Any other write is an error."""
    if list(change.before) != list(change.after):
        raise LostWrite(f"it adds to or removes from its argument `{change.name}`")
    for key, old in change.before.items():
        name, new = f"{change.name}.{key}", change.after[key]
        if same(old, new):
            continue
        if id(old) in inputs and isinstance(new, torch.Tensor):
            yield inputs[id(old)], new
        elif isinstance(old, tuple) and type(old) is type(new):
            yield from _replaced(Change(name, dict(enumerate(old)), dict(enumerate(new))), inputs)
        else:
            raise LostWrite(f"it sets `{name}` in its argument")
