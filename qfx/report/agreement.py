"""How far two models' results agree, also where their sizes depend on the data."""

import collections
import contextlib
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import cast

import torch
from torch import Tensor, nn

from qfx.data.calls import Call
from qfx.errors import Error
from qfx.ir.calls.tree import Tree, tensors_in
from qfx.ir.private import uncompiled
from qfx.ir.types import Function, Runtime
from qfx.report.noise import DIFFERENT_SHAPES, Noise


class _Output:
    """The sums for one output. `counts` has the float and the quantized model's rows."""

    def __init__(self) -> None:
        self.noise, self.differs, self.counts = Noise(), False, [0, 0]
        self.cosines = self.vectors = self.agreed = self.ranked = 0.0


class Agreement:
    """Measures the outputs that have one shape in both models, and counts the others' rows.

    Args:
        varying: Whether sizes may depend on the data. If not, a difference is an error.
    """

    def __init__(self, varying: bool) -> None:
        self._varying, self._outputs = varying, collections.defaultdict[str, _Output](_Output)

    def add(self, expected: object, actual: object, samples: int) -> None:
        if not self._varying:
            a, b = tensors_in(expected), tensors_in(actual)
            if [_shape(x) for x in a] != [_shape(x) for x in b]:
                raise Error(DIFFERENT_SHAPES)
            theirs = {str(i): [x] for i, x in enumerate(a)}
            ours = {str(i): [x] for i, x in enumerate(b)}
        else:
            theirs, ours = _by_name(expected), _by_name(actual)
        for name in theirs | ours:
            output, a, b = self._outputs[name], theirs.get(name, []), ours.get(name, [])
            for side, tensors in enumerate((a, b)):
                output.counts[side] += sum((*_shape(x), 1)[0] for x in tensors)
            output.differs |= [_shape(x) for x in a] != [_shape(x) for x in b]
            for x, y in () if output.differs else zip(a, b, strict=True):
                if isinstance(x, Tensor) and x.is_floating_point():
                    self._measure(output, x, y.to(x.device), samples)

    def _measure(self, output: _Output, x: Tensor, y: Tensor, samples: int) -> None:
        output.noise.add([x], [y])
        if x.numel():
            cosines = _cosines(x, y)
            output.cosines += float(cosines.sum())
            output.vectors += len(cosines)
        if x.ndim == 2 and x.shape[1] > 1 and (len(x) == samples or not self._varying):
            output.agreed += int((x.argmax(1) == y.argmax(1)).sum())
            output.ranked += len(x)

    @property
    def differing(self) -> dict[str, tuple[int, int]]:
        outputs = self._outputs.items()
        return {name: (x.counts[0], x.counts[1]) for name, x in outputs if x.differs}

    @property
    def sqnr(self) -> float | None:
        total, alike = Noise(), [x for x in self._outputs.values() if not x.differs]
        total.signal = sum(x.noise.signal for x in alike)
        total.error = sum(x.noise.error for x in alike)
        return None if self._varying and self.cosine is None else total.sqnr

    @property
    def cosine(self) -> float | None:
        alike = (x for x in self._outputs.values() if x.vectors and not x.differs)
        return next((x.cosines / x.vectors for x in alike), None)

    @property
    def top1(self) -> float | None:
        first = next(iter(self._outputs.values()), _Output())
        return first.agreed / first.ranked if first.ranked and not first.differs else None


def samples_in(call: Call, result: object) -> int:
    """A model that answers each tensor of a list, as a detector does, has a sample in each."""
    given = next(iter((*call.args, *call.kwargs.values())), None)
    listed = isinstance(result, list) or (isinstance(result, Tensor) and result.ndim)
    if not (listed and isinstance(given, list | tuple) and all(map(torch.is_tensor, given))):
        return call.size()
    answers = [_shape(x)[:1] for x in cast("Iterable[object]", result)]
    # Lists of feature maps go in and out too, and each of those keeps its batch axis.
    batched = isinstance(result, list) and answers == [_shape(x)[:1] for x in given]
    return len(given) if len(answers) == len(given) and not batched else call.size()


def _shape(x: object) -> tuple[int, ...]:
    return tuple(getattr(x, "shape", ()))


def _by_name(result: object) -> dict[str, list[Tensor]]:
    """The tensors of a list's items share their names, as each picture's `boxes` do."""

    def names(tree: Tree, name: str) -> list[str]:
        keys = ["" if tree.kind == "list" else f".{key}" for key in tree.keys]
        inner = [x for k, t in zip(keys, tree.children, strict=True) for x in names(t, name + k)]
        return [name.lstrip(".") or "output"] if tree.kind == "leaf" else inner

    leaves, found = list[tuple[str, Runtime]](), collections.defaultdict(list)
    for name, (_, x) in zip(names(Tree.of(result, "", leaves), ""), leaves, strict=True):
        found[name].append(x)
    return found


def _cosines(a: Tensor, b: Tensor) -> Tensor:
    """One for each sample. Where both are the same infinity, as under a mask, neither counts."""
    a, b = (x.double().reshape(len(x) if x.ndim > 1 else 1, -1) for x in (a, b))
    masked = ((a == b) & a.isinf()) | (a.isnan() & b.isnan())
    a, b = a.masked_fill(masked, 0), b.masked_fill(masked, 0)
    cosines = torch.cosine_similarity(a, b, eps=torch.finfo(a.dtype).tiny ** 0.5)
    return cosines.masked_fill((a == b).all(1), 1)


def scores_a_model(metric: Function) -> bool:
    """Whether a metric takes one model, as a budget's does, and not two results."""
    if not callable(metric):
        raise Error(f"`metric` must be a function, not {metric!r:.80}.")
    try:
        parameters = inspect.signature(getattr(metric, "forward", metric)).parameters.values()
    except ValueError:  # Built-in functions may not say.
        return False
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) == 1


def score(metric: Function, *args: object) -> float:
    value = metric(*args)
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise Error(f"`metric` must return one number, but returned {value!r:.80}.") from None


@contextlib.contextmanager
def part_noise(model: nn.Module, parts: Mapping[str, nn.Module]) -> Iterator[dict[str, Noise]]:
    """While the float model runs, give each submodule's inputs to its part too, and compare."""
    modules = dict(uncompiled(model).named_modules())
    if missing := parts.keys() - modules.keys():
        raise Error(f"The model has no submodule {min(missing)!r}. Pass a model and its copy.")
    noise = collections.defaultdict[str, Noise](Noise)

    def watch(path: str, hooks: contextlib.ExitStack) -> None:
        calls: list[Call] = []

        def before(_: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
            calls.append(Call(args, kwargs).map(torch.clone))

        def after(_: nn.Module, args: object, result: object) -> None:
            if (call := calls.pop()).fits(parts[path]):
                a, b = tensors_in(result), tensors_in(call(parts[path]))
                if [_shape(x) for x in a] == [_shape(x) for x in b]:
                    noise[path].add(a, b)

        module = modules[path]
        hooks.enter_context(
            module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
        )
        hooks.enter_context(module.register_forward_hook(after))

    with contextlib.ExitStack() as hooks:
        for path in parts:
            watch(path, hooks)
        yield noise
