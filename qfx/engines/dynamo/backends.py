"""The `torch.compile` backends.

One Dynamo graph serves every instance of a class, and gets the weights as arguments. Engines want
them as constants. So each call looks up the programs for its weights, and checks that those have
not changed.

Nothing is done before the first call. An error there reaches the user as it is, where Dynamo would
wrap it, or with `suppress_errors` run the model in eager mode.
"""

import collections
import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import nn
from torch.fx import GraphModule

from qfx.capturing.model import lock as capture_lock
from qfx.engines import Engine, Lowered, get_engine
from qfx.engines.dynamo import reference
from qfx.engines.dynamo.traced import Traced
from qfx.engines.dynamo.weights import Watch, addresses
from qfx.engines.wrappers.by_shape import Recent
from qfx.errors import Error, warn
from qfx.ir import private
from qfx.ir.calls import conditions
from qfx.ir.calls.signature import Signature
from qfx.ir.types import Function, Runtime
from qfx.passes import Pipeline
from qfx.passes.rewrite import sequences

Options = Mapping[str, object]


_ENGINES = {f"qfx_{name}": name for name in ("migraphx", "tensorrt", "triton")}


def engine_for(backend: str, device: torch.device | None) -> str | None:
    if backend == "qfx":
        return "triton" if device and device.type == "cuda" else "openvino"
    return _ENGINES.get(backend)


def _backend(name: str) -> Function:
    def backend(
        graph: GraphModule,
        examples: Sequence[object],
        *,
        options: Options | None = None,
        mode: str | None = None,
    ) -> Function:
        gpu = next((x.device for x in examples if isinstance(x, torch.Tensor) and x.is_cuda), None)
        return Compiled(Traced(graph), str(engine_for(name, gpu)), options or {}, mode, gpu).run

    backend.__name__ = name
    return backend


reference.register()  # `torch.compile` imports a backend before it traces.
default, migraphx, tensorrt, triton = map(_backend, ["qfx", *_ENGINES])


@dataclasses.dataclass
class _Instance:
    """The programs for one set of weights, each made for certain values of the scalar arguments."""

    watch: Watch
    programs: Recent[Lowered]


class Compiled:
    """Runs one Dynamo graph on an engine."""

    def __init__(
        self,
        traced: Traced,
        engine: str,
        options: Options,
        mode: str | None,
        gpu: torch.device | None = None,
    ) -> None:
        self._traced, self._engine_name, self._mode, self._gpu = traced, engine, mode, gpu
        self._options = dict(options)
        self._strict = bool(self._options.pop("strict", False))
        self._check_nan = bool(self._options.pop("check_nan", False))
        self._changes = collections.Counter[int]()
        self._latest: dict[int, tuple[int, int]] = {}
        self._arrange(set(traced.weights), set())

    def _arrange(self, weights: set[int], written: set[int]) -> None:
        """Choose which arguments are built into programs. One assignment, for other threads."""
        weights -= written
        inputs = [i for i in self._traced.tensors if i not in weights]
        self._state = sorted(weights), inputs, sorted(written), dict[Hashable, _Instance]()

    def run(self, *args: Runtime) -> object:
        weights, inputs, written, instances = self._state
        bound, given = [args[i] for i in weights], [args[i] for i in inputs]
        call = (*[x.shape for x in given], *[_number(args[i]) for i in self._traced.numbers])
        instance = instances.get(addresses(bound))
        program = instance.programs.get(call) if instance and instance.watch.holds(bound) else None
        if program is None:
            with capture_lock:
                if self._state[3] is instances:
                    program = self._program(args, call)
            if program is None:
                return self.run(*args)
        if written and _overlap([args[i] for i in written], bound + given):
            return self._in_pytorch(args)
        device = self._device
        given = [
            x.detach().to(device) if x.requires_grad or x.device != device else x
            for x in given or [torch.zeros(1)]
        ]
        results = program.forward(*given)
        for i in reversed(written):
            args[i].detach().copy_(results.pop())
        return self._traced.finish(args, results)

    def _program(self, args: Sequence[Runtime], call: tuple[Hashable, ...]) -> Lowered | None:
        """Find or make the program for a call. None if the arguments had to be arranged anew."""
        self._check()
        weights, inputs, written, instances = self._state
        bound = [args[i] for i in weights]
        key, numbers = addresses(bound), call[len(inputs) :]
        instance = instances.get(key)
        if instance is None or not instance.watch.holds(bound):
            if changing := self._changing_buffers(dict(zip(weights, bound, strict=True))):
                self._arrange(set(weights) - changing, set(written))
                return None
            means = [weights.index(i) for i in self._traced.means if i in weights]
            watch = Watch(bound, means, lambda: instances.pop(key, None))
            instance = _Instance(watch, Recent())
            for other, old in list(instances.items()):
                if old.watch.references.keys() == watch.references.keys():
                    instances.pop(other, None)
            instances[key] = instance
        program = instance.programs.find(call)
        if program is None:
            with torch.inference_mode(False), torch.no_grad():
                graph, more = self._traced.capture(args, inputs, written)
                if more:
                    self._arrange(set(weights), more.union(written))
                    return None
                Pipeline(sequences.for_engines()).in_place(graph)
                program = Lowered(graph, self._engine, self._strict, self._check_nan)
            instance.programs.add(program, functools.partial(_takes, program.signature, numbers))
            instance.programs[call] = program
        return program

    def _in_pytorch(self, args: Sequence[Runtime]) -> object:
        problem = "a graph that writes to one of two tensors which share their memory"
        remedy = "Write to a `.clone()`, or compute the result out of place."
        if self._strict:
            raise Error(f"{self._engine.name} cannot run {problem}. {remedy}")
        warn(f"PyTorch, not {self._engine.name}, runs {problem}. {remedy}")
        with torch.no_grad():
            results = self._traced.core(*self._traced.unboxed(args))
        return self._traced.finish(args, results)

    @functools.cached_property
    def _engine(self) -> Engine:
        return get_engine(self._engine_name, self._options, self._gpu)

    @functools.cached_property
    def _device(self) -> torch.device:
        return self._engine.device()

    def _check(self) -> None:
        name = self._engine.name
        if self._mode is not None:
            raise Error(f"qfx's backends have no mode {self._mode!r}. Use `options=` instead.")
        if self._traced.needs_gradients:
            raise Error(
                f"This call needs gradients, but {name} computes none. Call the compiled model "
                "under `torch.no_grad()`, and train the model itself."
            )
        if private.any_autocast():
            raise Error(
                f"{name} does not follow `torch.autocast`. Call the model outside of it, and "
                "choose a narrower float with `options={'precision': …}`."
            )

    def _changing_buffers(self, weights: dict[int, torch.Tensor]) -> set[int]:
        """Those that keep changing while the trained weights do not, such as a step counter."""
        marks = {i: (id(x), x.is_inference() or private.version_of(x)) for i, x in weights.items()}
        changed = [i for i, mark in marks.items() if self._latest.get(i, mark) != mark]
        self._latest = marks
        if any(_is_trained(weights[i]) for i in changed):
            return set()
        self._changes.update(changed)
        return {i for i in changed if self._changes[i] > 1}


def _is_trained(x: torch.Tensor) -> bool:
    return isinstance(x, nn.Parameter) or x.dtype in (torch.int8, torch.uint8)


def _number(x: object) -> object:
    return repr(x.item()) if isinstance(x, torch.Tensor) else x  # NaN is not equal to itself.


def _takes(signature: Signature, numbers: tuple[Hashable, ...], call: tuple[Runtime, ...]) -> bool:
    """A call has its tensors' shapes, and then its numbers."""
    shapes = call[: len(call) - len(numbers)]
    fits = all(x.takes(shape) for x, shape in zip(signature.inputs, shapes, strict=False))
    same = call[len(shapes) :] == numbers
    return same and fits and conditions.hold(signature.conditions, shapes)


def _overlap(written: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor]) -> bool:
    owners = collections.Counter(x.untyped_storage().data_ptr() for x in tensors if x.numel())
    return any(owners[x.untyped_storage().data_ptr()] > 1 for x in written)
