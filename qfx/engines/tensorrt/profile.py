"""Optimization profiles: the ranges of input shapes that one TensorRT engine takes."""

import dataclasses
from collections.abc import Mapping, Sequence

import torch
from torch.fx import GraphModule, Node

from qfx.converters.builder import Size
from qfx.converters.network import is_static
from qfx.converters.table import shape_of
from qfx.engines.sizes import Guards
from qfx.errors import Error
from qfx.ir.calls import conditions
from qfx.ir.calls.signature import Signature
from qfx.ir.edit import value_of

Shape = Sequence[int]
Request = Sequence[int] | Mapping[str, Sequence[Shape]]
"""The least, the usual and the greatest batch size, or those three shapes by an input's name."""

_LEAST_LIMIT = 32


@dataclasses.dataclass(frozen=True)
class Profile:
    """For each input by name, its least, usual and greatest shape.

    Attributes:
        fixed: The names and axes whose ranges the user chose.
    """

    ranges: dict[str, tuple[Shape, ...]]
    fixed: frozenset[tuple[str, int]]

    def takes(self, shapes: Sequence[Shape]) -> bool:
        """Whether an engine takes these inputs. Outside a range of the user's, that is an error."""
        inside = True
        for (name, (low, _, high)), shape in zip(self.ranges.items(), shapes, strict=True):
            for axis, size in enumerate(shape):
                if low[axis] <= size <= high[axis]:
                    continue
                if (name, axis) in self.fixed:
                    raise Error(
                        f"The input {name} has shape {tuple(shape)}, but its `profile` allows "
                        f"{low[axis]} to {high[axis]} on axis {axis}. Widen the profile, or leave "
                        "it out to rebuild the engine when a shape needs that."
                    )
                inside = False
        return inside


def choose(
    graph: GraphModule,
    request: Request | None,
    shapes: Sequence[Shape],
    earlier: Profile | None = None,
    signature: Signature | None = None,
) -> Profile:
    """The user's ranges, and on other axes a range around `shapes` for which the graph holds.

    That is from the least size up to the next power of two, or to 32 if that is more. It reaches
    as far as an earlier profile did, so that two shapes do not take turns to rebuild an engine.
    The signature is given for a file, where nothing else will check the inputs against the graph.
    """
    inputs = {node.name: shape_of(value_of(node)) for node in _inputs(graph)}
    usual = _by_size(inputs, shapes)
    reached = _by_size(inputs, [high for *_, high in earlier.ranges.values()]) if earlier else {}
    given = _requested(inputs, request)
    # A model may never compare its batch sizes, so an unnamed one takes an equal one's range.
    batches = [shape[0] for shape in inputs.values() if shape and shape[0] in usual]
    named = {usual[size]: given[size] for size in batches if size in given}
    given = {size: named[usual[size]] for size in batches if usual[size] in named} | given
    low, usual, high = ({**usual, **{s: n[i] for s, n in given.items()}} for i in range(3))
    guards, assumed = Guards.of(graph), signature.conditions if signature else ()

    def at(sizes: Mapping[Size, int]) -> list[Shape]:
        return [tuple(sizes.get(n, n) for n in shape) for shape in inputs.values()]

    def holds(sizes: Mapping[Size, int]) -> bool:
        point = at(sizes)
        return guards.hold_for(point) and conditions.hold(assumed, point)

    for point in (low, usual, high) if signature and given else ():
        if not holds(point):
            raise Error(
                f"`profile` reaches the shapes {at(point)}, for which the graph does "
                "not hold. Narrow it, or capture the model on such shapes."
            )
    for size in [size for size in usual if size not in given]:
        now = usual[size]
        limit = max(_LEAST_LIMIT, 1 << (now - 1).bit_length(), reached.get(size, 0))
        low[size] = next((n for n in range(1, now) if holds({**low, size: n})), now)
        high[size] = next((n for n in range(limit, now, -1) if holds({**high, size: n})), now)
    points = zip(*map(at, (low, usual, high)), strict=True)
    axes = [(name, axis, size) for name, shape in inputs.items() for axis, size in enumerate(shape)]
    fixed = frozenset((name, axis) for name, axis, size in axes if size in given)
    return Profile(dict(zip(inputs, points, strict=True)), fixed)


def check(graph: GraphModule, signature: Signature, request: Request | None) -> None:
    """Refuse a request that is malformed, or that asks for shapes that the graph does not take."""
    if request is None:
        return
    inputs = dict(zip((node.name for node in _inputs(graph)), signature.inputs, strict=True))
    if not isinstance(request, Mapping):
        _check_order(request, request)
        request = {
            name: [(n, *x.shape[1:]) for n in request]
            for name, x in inputs.items()
            if 0 in x.dynamic
        }
    for name, shapes in request.items():
        if name not in inputs:
            raise Error(f"`profile` names {name!r}, but the inputs are {list(inputs)}.")
        rank = len(inputs[name].shape)
        if not _is_list(shapes, 3) or not all(_is_list(shape, rank) for shape in shapes):
            raise Error(f"`profile` needs three shapes of {rank} axes for {name}, not {shapes!r}.")
        for sizes in zip(*shapes, strict=True):
            _check_order(sizes, shapes)
        for shape in shapes:
            inputs[name].check(torch.empty(shape, dtype=inputs[name].dtype, device="meta"))


def _is_list(x: object, length: int) -> bool:
    return isinstance(x, Sequence) and len(x) == length


def _check_order(sizes: Sequence[int], whole: object) -> None:
    if not (_is_list(sizes, 3) and is_static(*sizes) and 1 <= sizes[0] <= sizes[1] <= sizes[2]):
        raise Error(
            f"`profile` takes the least, the usual and the greatest size, from 1 up and in that "
            f"order, not {whole!r}. For example: `profile=(1, 8, 32)`."
        )


def _inputs(graph: GraphModule) -> list[Node]:
    return graph.graph.find_nodes(op="placeholder")


def _by_size(inputs: Mapping[str, Sequence[Size]], shapes: Sequence[Shape]) -> dict[Size, int]:
    pairs = zip(inputs.values(), shapes, strict=True)
    return {s: n for pair in pairs for s, n in zip(*pair, strict=True) if not is_static(s)}


def _requested(inputs: Mapping[str, Sequence[Size]], request: Request | None) -> dict[Size, Shape]:
    """The user's three values for each size that varies."""
    given: dict[Size, Shape] = {}
    for name, shape in inputs.items():
        if isinstance(request, Mapping):
            columns = list(zip(*request.get(name, ()), strict=True))
        else:
            columns = [tuple(request)] if request else []
        for size, column in zip(shape, columns, strict=False):
            if not is_static(size) and given.setdefault(size, column) != column:
                raise Error(
                    f"`profile` gives the ranges {given[size]} and {column} to axes that have one "
                    f"size, one of them of {name}. Give both the same."
                )
    return given
