"""Recording what a model passes to its submodules, as calibration data for each of them."""

import contextlib
import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

import torch
from torch import nn

from qfx.errors import summary
from qfx.io.batches import Batches, Call, blaming
from qfx.io.capture import evaluating
from qfx.ir.tree import Tree


class Recording:
    """One module's calls, which are kept in a temporary file and can be gone through many times.

    Attributes:
        problem: Why no graph could stand in for the module, if its calls showed that.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self.problem: str | None = None
        self._file, self._offsets, self._states = file, list[int](), list[Any]()

    def __len__(self) -> int:
        return len(self._offsets)

    def __iter__(self) -> Iterator[Call]:
        for offset in self._offsets:
            self._file.seek(offset)
            yield pickle.load(self._file)  # Only what this object wrote, to an unnamed file.

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._states.append(_state(module, args, kwargs))
        call = Call(args, kwargs).map(lambda x: x.to("cpu", copy=True))
        if self.problem or not all(x.numel() for x in call.tensors()):
            return
        try:
            data = pickle.dumps(call)
        except Exception as error:  # Each class refuses in its own way.
            self.problem = f"its arguments cannot be recorded ({summary(error)})"
            return
        self._offsets.append(self._file.seek(0, os.SEEK_END))
        self._file.write(data)

    def _after(self, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        before, after = self._states.pop(), _state(module, args, kwargs)
        if list(map(id, before)) != list(map(id, after)):
            self.problem = "it changes its attributes or its arguments, which a graph would not"


def _state(module: nn.Module, args: Any, kwargs: Any) -> list[Any]:
    """The objects that a call could replace, or add to, in Python."""
    leaves: list[tuple[str, Any]] = []
    Tree.of((args, kwargs), "", leaves)
    found = [leaf for _, leaf in leaves]
    for part in module.modules():
        for name, value in vars(part).items():
            # Weight norm sets `weight` afresh in each call, and recurrent layers their own lists.
            if not name.startswith("_") and name != "weight":
                found += value if isinstance(value, list) else [value]
    return found


@contextlib.contextmanager
def recording(
    model: nn.Module, paths: Iterable[str], batches: Batches
) -> Iterator[dict[str, Recording]]:
    """Run a model on every batch, and give the calls of the submodules at these paths."""
    with tempfile.TemporaryFile(prefix="qfx-") as file:
        found = {path: Recording(file) for path in paths}
        with evaluating(model), contextlib.ExitStack() as hooks:
            for path, calls in found.items():
                module = model.get_submodule(path)
                hooks.enter_context(
                    module.register_forward_pre_hook(calls._before, prepend=True, with_kwargs=True)
                )
                hooks.enter_context(module.register_forward_hook(calls._after, with_kwargs=True))
            for index, call in enumerate(batches):
                with blaming(f"Calibration batch {index}"):
                    call.map(torch.clone)(model)
        yield found
