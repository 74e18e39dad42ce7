"""Samples of PyTorch's operator database, and what becomes of each on an engine."""

import contextlib
import functools
import random
import warnings
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import qfx
from qfx.capturing.model import capture
from qfx.data.calls import Call
from qfx.engines import Engine
from qfx.errors import summary
from qfx.ir.edit import results_of

RUNS, WRONG, CRASH = "runs", "wrong", "crash"
TOLERANCE = 1e-4
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


@functools.cache
def database() -> dict[str, object]:
    """Every `OpInfo` that has float32 on the CPU, by name."""
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db if torch.float32 in op.supported_dtypes("cpu")}


class Sample:
    """One call. Every tensor in it is an input of the graph, so that nothing is folded."""

    def __init__(self, function: Callable, args: Sequence, kwargs: dict, name: str) -> None:
        self.has_values = "empty" not in name  # These ops leave their results unset.
        self.function, (self._leaves, self._tree) = function, tree_flatten((args, kwargs))
        self.inputs = [x.detach().clone() for x in self._leaves if isinstance(x, Tensor)]

    def __call__(self, inputs: Iterator[Tensor]) -> list[object]:
        leaves = [next(inputs) if isinstance(x, Tensor) else x for x in self._leaves]
        args, kwargs = tree_unflatten(leaves, self._tree)
        first, *others = tree_leaves(self.function(*args, **kwargs)) or [None]
        # An op returns None or an empty tensor in the place of what only training needs.
        others = [x for x in others if x is not None and getattr(x, "numel", lambda: 1)()]
        return [torch.full((), x) if isinstance(x, _NUMBERS) else x for x in (first, *others)]

    def __repr__(self) -> str:
        shown = [f"{x.dtype}{list(x.shape)}"[6:] if torch.is_tensor(x) else x for x in self._leaves]
        return str(tree_unflatten(shown, self._tree))

    @functools.cached_property
    def expected(self) -> list[object] | None:
        """PyTorch's results, or None if it rejects the call."""
        with contextlib.suppress(Exception), quiet():
            return self(x.clone() for x in self.inputs)

    @property
    def is_empty(self) -> bool:
        return any(torch.is_tensor(x) and not x.numel() for x in [*self.inputs, *self.expected])


def samples_of(name: str, most: int | None = None) -> list[Sample]:
    op = database()[name]
    torch.manual_seed(0)
    with quiet():
        given = list(op.sample_inputs("cpu", torch.float32))
    found = [Sample(op.op, (x.input, *x.args), x.kwargs, name) for x in given]
    random.Random(0).shuffle(found)
    valid = [sample for sample in found if sample.expected is not None]
    return sorted(valid, key=lambda sample: sample.is_empty)[:most]


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


class _Together(nn.Module):
    def __init__(self, samples: Sequence[Sample]) -> None:
        super().__init__()
        self.samples = samples

    def forward(self, inputs: list[Tensor]) -> list[list[object]]:
        given = iter(inputs)
        return [sample(given) for sample in self.samples]


def outcomes(samples: Sequence[Sample], engines: dict[str, Engine]) -> dict[str, list[str]]:
    """For each engine and sample: "runs", "wrong: …", "crash: …", or why PyTorch keeps it.

    The samples go into one graph, which is quicker, and are taken apart if that fails.
    """
    inputs = [x for sample in samples for x in sample.inputs] or [torch.zeros(1)]
    try:
        with quiet():
            graph = capture(
                _Together(samples), Call(([x.clone() for x in inputs],), {}), batch=False
            )
    except Exception as error:
        if len(samples) > 1:
            return _halved(samples, engines)
        return {name: [f"not captured: {summary(error)}"] for name in engines}
    found = {}
    for name, engine in engines.items():
        try:
            with quiet(), torch.no_grad():
                found[name] = _on_engine(graph, samples, inputs, engine)
        except Exception as error:
            if len(samples) > 1:
                found |= _halved(samples, {name: engine})
            else:
                kind = (
                    "" if isinstance(error, _PartFailed) else f"{CRASH}: {type(error).__name__}: "
                )
                found[name] = [kind + summary(error)]
    return found


def _halved(samples: Sequence[Sample], engines: dict[str, Engine]) -> dict[str, list[str]]:
    half = len(samples) // 2
    first, second = outcomes(samples[:half], engines), outcomes(samples[half:], engines)
    return {name: first[name] + second[name] for name in engines}


class _PartFailed(Exception):
    pass


def _on_engine(graph, samples: Sequence[Sample], inputs: list[Tensor], engine: Engine) -> list[str]:
    assert not engine.verify, "PyTorch would step in for a wrong result."
    lowered = qfx.lower(graph, engine=engine)
    parts = lowered.plan.parts
    results = lowered([x.clone() for x in inputs])
    if failure := next(filter(None, (part.failure for part in parts)), None):
        raise _PartFailed(failure)
    why, drawn = dict(lowered.plan.in_pytorch), set()
    for node in lowered.plan.graph.graph.nodes:
        if "random" in why.get(node, "") or drawn.intersection(node.all_input_nodes):
            drawn.add(node)
        why[node] = why.get(node) or next(filter(None, map(why.get, node.all_input_nodes)), None)
    returned, found = iter(results_of(lowered.plan.graph)), []
    for sample, actual in zip(samples, results, strict=True):
        nodes = [next(returned) for x in actual if torch.is_tensor(x)]
        wrong = drawn.isdisjoint(nodes) and _difference(sample, actual)
        found.append(wrong or next(filter(None, map(why.get, nodes)), RUNS))
    return found


def _difference(sample: Sample, actual: list[object]) -> str | None:
    expected = sample.expected
    if not sample.has_values:
        actual, expected = (list(map(torch.zeros_like, xs)) for xs in (actual, expected))
    try:
        torch.testing.assert_close(actual, expected, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True)
    except AssertionError as error:
        return f"{WRONG}: {' '.join(str(error).split())[:260]} for {sample}"
    return None
