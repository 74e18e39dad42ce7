"""How far two models' results agree, also where their sizes depend on the data."""

import collections
import contextlib
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from qfx.data.calls import Call, Parameters
from qfx.engines import Lowered
from qfx.errors import Error
from qfx.ir.calls.tree import Tree, tensors_in
from qfx.ir.edit import value_of
from qfx.ir.partial import Partial
from qfx.ir.private import uncompiled
from qfx.ir.types import Function, Runtime
from qfx.report.measures import (
    Ending,
    Kind,
    Score,
    endings,
    errors,
    formats_in,
    is_cache,
    kind_of,
    leniency_for,
    masks_in,
    plain_name,
    probe,
    unpadded,
)
from qfx.report.noise import DIFFERENT_SHAPES, Noise, in_pieces


class _Output:
    """The sums for one output. `counts` has the float and the quantized model's rows."""

    def __init__(self) -> None:
        self.noise, self.differs, self.counts = Noise(), False, [0, 0]
        self.cosines = self.vectors = self.agreed = self.ranked = self.error = 0.0
        self.kind: Kind | None = None


class Agreement:
    """Measures the outputs that have one shape in both models, and counts the others' rows.

    A cache and the positions that a mask hides do not count.

    Args:
        parameters: The float model's, by whose names masks are known.
        varying: Whether sizes may depend on the data. If not, a difference is an error.
    """

    def __init__(
        self,
        parameters: Parameters,
        endings: Mapping[str, Ending],
        leniency: float = 1,
        varying: bool = False,
    ) -> None:
        self._parameters, self._endings, self._leniency = parameters, endings, leniency
        self._varying, self._outputs = varying, collections.defaultdict[str, _Output](_Output)

    @staticmethod
    def of(model: nn.Module, quantized: nn.Module) -> "Agreement":
        graph = quantized.graph if isinstance(quantized, Lowered) else quantized
        parts = graph.parts.values() if isinstance(graph, Partial) else [graph]
        graphs = (x.graph if isinstance(x, Lowered) else x for x in parts)
        leniency = leniency_for(number for x in graphs for number in formats_in(x))
        return Agreement(Parameters.of(model), endings(graph), leniency, _sizes_vary(graph))

    def add(self, call: Call, expected: object, actual: object) -> None:
        theirs, ours = _by_name(expected, self._varying), _by_name(actual, self._varying)
        if not self._varying:
            a, b = ([x for [x] in found.values()] for found in (theirs, ours))
            if [_shape(x) for x in a] != [_shape(x) for x in b]:
                raise Error(DIFFERENT_SHAPES)
            ours = {name: [x] for name, x in zip(theirs, b, strict=True)}
        masks, samples = masks_in(call.named(self._parameters)), samples_in(call, expected)
        for name in theirs | ours:
            output, a, b = self._outputs[name], theirs.get(name, []), ours.get(name, [])
            for side, tensors in enumerate((a, b)):
                output.counts[side] += sum((*_shape(x), 1)[0] for x in tensors)
            output.differs |= [_shape(x) for x in a] != [_shape(x) for x in b]
            for x, y in () if output.differs else zip(a, b, strict=True):
                if isinstance(x, Tensor) and x.is_floating_point() and x.numel():
                    output.kind = output.kind or kind_of(name, x, self._endings.get(name))
                    self._measure(output, x, y.to(x.device), masks, samples)

    def _measure(
        self, output: _Output, x: Tensor, y: Tensor, masks: Sequence[Tensor], samples: int
    ) -> None:
        has_rows = x.ndim == 2 and x.shape[1] > 1 and (len(x) == samples or not self._varying)
        x, y = unpadded(x, masks), unpadded(y, masks)
        output.noise.add([x], [y])
        output.cosines += float((cosines := _cosines(x, y)).sum())
        output.vectors += len(cosines)
        if output.kind and output.kind is not Kind.VALUES:
            output.error += float(errors(output.kind, x, y).sum())
        if has_rows or output.kind is not Kind.VALUES:
            output.agreed += int((x.argmax(-1) == y.argmax(-1)).sum())
            output.ranked += x.shape[:-1].numel()

    @property
    def scores(self) -> list[Score]:
        """One for each output that is judged."""
        alike = {name: x for name, x in self._outputs.items() if not x.differs}
        found = []
        for name, kind in self._judged({name: x.kind for name, x in alike.items() if x.kind}):
            x, rows = alike[name], max(alike[name].ranked, 1)
            error = 10 ** (-x.noise.sqnr / 10) if kind is Kind.VALUES else x.error / rows
            found.append(Score.of(name, kind, error, self._leniency, x.agreed / rows))
        return found

    @property
    def worst(self) -> Score | None:
        return max(self.scores, key=lambda score: score.strain, default=None)

    def _judged(self, kinds: Mapping[str, Kind]) -> list[tuple[str, Kind]]:
        """Beside logits, embeddings are only the states that led to them."""
        logits = {Kind.TOKENS, Kind.CLASSES}.intersection(kinds.values())
        return [
            (name, kind)
            for name, kind in kinds.items()
            if self._endings.get(name) is not Ending.SELECTION
            if not (logits and kind is Kind.EMBEDDINGS)
        ]

    def probed(self, call: Call, result: object, generator: torch.Generator) -> Tensor:
        """The sum of each judged output's product with a `probe`, in units of its limit."""
        masks, named = masks_in(call.named(self._parameters)), _by_name(result, varying=False)
        floats = {n: x for n, [x] in named.items() if torch.is_tensor(x) and x.is_floating_point()}
        kinds = {n: kind_of(n, x.detach(), self._endings.get(n)) for n, x in floats.items()}
        total = torch.zeros(())
        for name, kind in self._judged(kinds):
            x = unpadded(floats[name], masks)
            total = (
                total + (x.nan_to_num(0, 0, 0) * probe(kind, x, generator)).sum() / kind.value**0.5
            )
        return total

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
        ranks = first.ranked and not first.differs and first.kind is not Kind.EMBEDDINGS
        return first.agreed / first.ranked if ranks else None


def _sizes_vary(graph: nn.Module) -> bool:
    """Whether the outputs' sizes may depend on the inputs' values."""
    if not isinstance(graph, torch.fx.GraphModule):
        return isinstance(graph, Partial)
    values = map(value_of, graph.graph.output_node().all_input_nodes)
    return any(free_unbacked_symbols(x) for x in values if isinstance(x, torch.Tensor))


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


def _by_name(result: object, varying: bool) -> dict[str, list[Tensor]]:
    """If sizes vary, a list's items share their names, as each picture's `boxes` do."""

    def names(tree: Tree, name: str) -> list[str]:
        keys = ["" if tree.kind == "list" and varying else f".{key}" for key in tree.keys]
        inner = [x for k, t in zip(keys, tree.children, strict=True) for x in names(t, name + k)]
        return [plain_name(name)] if tree.kind == "leaf" else inner

    leaves, found = list[tuple[str, Runtime]](), collections.defaultdict(list)
    for name, (_, x) in zip(names(Tree.of(result, "", leaves), ""), leaves, strict=True):
        if not is_cache(name):
            found[name].append(x)
    return found


def _cosines(a: Tensor, b: Tensor) -> Tensor:
    """One for each sample. Where both are the same infinity, as under a mask, neither counts."""
    rows = (in_pieces(x.reshape(len(x) if x.ndim > 1 else 1, -1)) for x in (a, b))
    sums = torch.zeros(4, 1, dtype=torch.float64, device=a.device)
    for a, b in zip(*rows, strict=True):
        masked = ((a == b) & a.isinf()) | (a.isnan() & b.isnan())
        a, b = a.masked_fill(masked, 0), b.masked_fill(masked, 0)
        sums = sums + torch.stack([x.sum(1) for x in (a * b, a * a, b * b, a != b)])
    sizes = sums[1:3].sqrt().clamp(min=torch.finfo(sums.dtype).tiny ** 0.5)
    return (sums[0] / sizes[0] / sizes[1]).masked_fill(sums[3] == 0, 1)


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
