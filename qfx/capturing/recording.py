"""Recording what a model passes to its submodules, as calibration data for each of them."""

import contextlib
import random
from collections.abc import Iterable

import torch
from torch import nn

from qfx.capturing import autocast
from qfx.capturing.eval_mode import evaluating
from qfx.data.batches import Batches, blaming
from qfx.data.calls import Call
from qfx.data.snapshot import Snapshot
from qfx.data.spool import Spool, SpoolFile, Unpicklable
from qfx.errors import Error
from qfx.ir.types import Anything


class Recording(Spool[Call]):
    """One module's calls.

    Attributes:
        problem: Why no graph could stand in for the module, if its calls showed that.
        dtypes: How the code around the module has set autocast.
    """

    def __init__(self, file: SpoolFile) -> None:
        super().__init__(file)
        self.problem: str | None = None
        self.dtypes: autocast.Dtypes = {}
        self._states: list[tuple[list[object], Snapshot]] = []

    def _before(
        self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> None:
        self._states.append((_attributes(module), Snapshot({"args": args, "kwargs": kwargs})))
        call = Call(args, kwargs).map(lambda x: x.to("cpu", copy=True))
        if len(self) and self.dtypes != autocast.current():
            self.problem = "it is called under different settings of autocast"
        if self.problem or not all(x.numel() for x in call.tensors()):
            return
        self.dtypes = autocast.current()
        try:
            self.append(call)
        except Unpicklable as error:
            self.problem = f"its arguments cannot be recorded ({error})"

    def _after(self, module: nn.Module, *_: object) -> None:
        before, arguments = self._states.pop()
        if list(map(id, before)) != list(map(id, _attributes(module))) or arguments.changes():
            self.problem = "it changes its attributes or its arguments, which a graph would not"


def _attributes(module: nn.Module) -> list[object]:
    """The objects that a call could replace, or add to, in Python."""
    found: list[object] = []
    for part in module.modules():
        for name, value in vars(part).items():
            # Weight norm sets `weight` afresh in each call, and recurrent layers their own lists.
            if not name.startswith("_") and name != "weight":
                found += value if isinstance(value, list) else [value]
    return found


def recording(model: nn.Module, paths: Iterable[str], batches: Batches) -> dict[str, Recording]:
    """Run a model on every batch, and give the calls of the submodules at these paths."""
    file = SpoolFile()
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
    return found


def calls_during(run: Anything, model: nn.Module) -> list[Call]:
    """In a shuffled order, since some passes look only at the first, and a pipeline's differ."""
    calls = list[Call]()

    def note(_: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        calls.append(Call(args, kwargs).map(lambda x: x.detach().to("cpu", copy=True)))

    with evaluating(model), model.register_forward_pre_hook(note, prepend=True, with_kwargs=True):
        run()
    if not calls:
        raise Error("The calibration function never called the model. Pass the one that it runs.")
    return random.Random(0).sample(calls, len(calls))
