"""A cache of fixed capacity, so that each token is one replay, with no copy of it and no wait."""

import collections
import dataclasses
import functools
import threading
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from qfx.converters.builder import Size, Unsupported
from qfx.engines import one_token
from qfx.engines.base import Engine
from qfx.engines.sizes import input_shapes
from qfx.engines.wrappers import Program
from qfx.engines.wrappers.replayed import Replayed
from qfx.errors import EngineFailure, Error
from qfx.ir.calls import conditions
from qfx.ir.calls.cache import Held
from qfx.ir.module import Module
from qfx.ir.types import Anything, Runtime

LEAST_CAPACITY = 128
_IDLE = 4
Sizes = dict[Size, int]


def for_decoder(graph: Module, count: int, engine: Anything) -> "FixedCache | None":
    """Only a library's interface says that a cache may be padded. The engine has `replay`."""
    if not graph.signature.supplies_state:
        return None
    return FixedCache(graph, count, dataclasses.replace(engine, replay=False), engine.replay)


class FixedCache:
    """The program for one token. The capacity doubles when it is full.

    Attributes:
        remarks: Why it takes no call, and the cache is copied for each token, if so.
    """

    def __init__(self, graph: Module, count: int, engine: Engine, replay: bool) -> None:
        self._graph, self._count, self._engine, self._shapes = (
            graph,
            count,
            engine,
            input_shapes(graph),
        )
        self._replays = replay and engine.device().type == "cuda"
        self.idle, self.remarks = list[_Store](), list[str]()
        self._lock = threading.Lock()
        self._tokens: Size = 0
        self._old = one_token.old_sizes(graph)
        self.growth: list[tuple[int, Size] | None] = []

    @functools.cached_property
    def _step(self) -> Program | None:
        try:
            self._tokens, self.growth = one_token.growth_of(self._graph, self._count)
            step = one_token.step_of(self._graph, self._count, self._engine.device())
            if reasons := self._engine.unsupported(step)[0]:
                raise Unsupported(next(iter(reasons.values())))
        except Unsupported as reason:
            self.remarks.append(f"the cache is copied for each token, because {reason}")
            return None
        return self._engine.program(step)

    def takes(self, inputs: Sequence[Runtime]) -> bool:
        if self._step is None or (sizes := self._sizes(inputs))[self._tokens] != 1:
            return False
        held, sizes = inputs[-1], self._padded(sizes)
        if isinstance(held, _Stored) and held.store and held.store.sizes == sizes:
            return True
        shapes = [[sizes.get(n, n) for n in shape] for shape in self._shapes]
        on_device = all(x.device == self._engine.device() for x in inputs[:-1])
        return on_device and conditions.hold(self._graph.signature.conditions, shapes)

    def _sizes(self, inputs: Sequence[Runtime]) -> Sizes:
        pairs = zip(self._shapes, inputs, strict=False)
        return {size: n for shape, x in pairs for size, n in zip(shape, x.shape, strict=True)}

    def _padded(self, sizes: Sizes) -> Sizes:
        """The sizes that the program sees. Without attention, nothing reads the old tokens."""
        old = {n: max(1 << sizes[n].bit_length(), LEAST_CAPACITY) for n in self._old}
        return sizes | (old if any(self.growth) else dict.fromkeys(old, 2))

    def __call__(self, *inputs: Runtime) -> list[Runtime]:
        (*given, held), sizes = inputs, self._sizes(inputs)
        padded = self._padded(sizes)
        store = held.store if isinstance(held, _Stored) and held.owner is self else None
        if not (store and store.sizes == padded):
            store = self._holding(held.read(), padded)
        for i, (x, shape) in enumerate(zip(given, self._shapes, strict=False)):
            sides = [n for size in reversed(shape) for n in (padded[size] - sizes[size], 0)]
            given[i] = (
                torch.nn.functional.pad(x.to(store.device), sides)
                if any(sides)
                else x.to(store.device)
            )
        grown = dict.fromkeys(size for _, size in filter(None, self.growth))
        counts = {size: torch.full((1,), sizes[size], device=store.device) for size in grown}
        outputs = store.step(given, counts)
        if isinstance(held, _Stored) and held.store is store:
            held.store = None
        lengths = [grows and (grows[0], sizes[grows[1]] + 1) for grows in self.growth]
        return [*outputs, _Stored(self, store, lengths)]

    def _holding(self, tensors: Sequence[Tensor], sizes: Sizes) -> "_Store":
        with self._lock:
            if store := next((x for x in self.idle.copy() if x.sizes == sizes), None):
                self.idle.remove(store)
            del self.idle[:-_IDLE]
        if store is None:
            assert self._step
            like = [
                torch.empty([sizes.get(n, n) for n in shape], dtype=x.dtype, device="meta")
                for shape, x in zip(self._shapes[-self._count :], tensors, strict=True)
            ]
            try:
                store = _Store(
                    self._step, like, self.growth, sizes, self._engine.device(), self._replays
                )
            except torch.OutOfMemoryError as error:
                raise EngineFailure("the GPU has no room for its capacity") from error
        store.load(tensors)
        return store


@dataclasses.dataclass
class _Stack:
    """The state's tensors of one kind, so that one kernel writes to them all."""

    data: Tensor
    members: list[int]
    grows: tuple[int, Size] | None


class _Store:
    """The memory of one cache, and the recording that reads it. That only computes, and so it may
    be run again to check or to record it."""

    def __init__(
        self,
        step: Program,
        like: Sequence[Tensor],
        growth: Sequence[tuple[int, Size] | None],
        sizes: Sizes,
        device: torch.device,
        replays: bool,
    ) -> None:
        kinds = collections.defaultdict[Hashable, list[int]](list)
        for i, x in enumerate(like):
            kinds[x.shape, x.dtype, growth[i]].append(i)
        with torch.inference_mode(False):
            self._stacks = [
                _Stack(
                    like[own[0]].new_empty(len(own), *like[own[0]].shape, device=device),
                    own,
                    growth[own[0]],
                )
                for own in kinds.values()
            ]
            views = {
                i: x for one in self._stacks for i, x in zip(one.members, one.data, strict=True)
            }
        self.tensors, self.sizes, self.device = [views[i] for i in sorted(views)], sizes, device
        counts = len({grows[1] for grows in growth if grows})
        program = functools.partial(_stacked, step, self.tensors, self._stacks, counts)
        self._program = Replayed(program, device) if replays else program
        self._stream: torch.cuda.Stream | None = None

    def take_turn(self) -> None:
        """Work that another stream has queued on this memory comes first."""
        if (
            self.device.type == "cuda"
            and (own := torch.cuda.current_stream(self.device)) != self._stream
        ):
            own.wait_stream(self._stream or own)
            self._stream = own

    @torch.no_grad()
    def load(self, tensors: Sequence[Tensor]) -> None:
        self.take_turn()
        for one in self._stacks:
            values = torch.stack([tensors[i] for i in one.members])
            one.data.zero_()[tuple(map(slice, values.shape))] = values

    @torch.no_grad()
    def step(self, given: Sequence[Tensor], counts: dict[Size, Tensor]) -> Sequence[Tensor]:
        self.take_turn()
        outputs = self._program(*given, *counts.values())
        for one, new in zip(self._stacks, outputs[-len(self._stacks) :], strict=True):
            if one.grows:
                one.data.index_copy_(one.grows[0] + 1, counts[one.grows[1]], new)
            else:
                one.data.copy_(new)
        return outputs[: -len(self._stacks)]


def _stacked(
    step: Program, state: list[Tensor], stacks: list[_Stack], counts: int, *inputs: Tensor
) -> list[Tensor]:
    cut = len(inputs) - counts
    outputs = step(*inputs[:cut], *state, *inputs[cut:])
    new = outputs[-len(state) :]
    return [*outputs[: -len(state)], *(torch.stack([new[i] for i in x.members]) for x in stacks)]


class _Stored(Held):
    """The next call takes the store, and leaves only what was read."""

    def __init__(
        self, owner: FixedCache, store: _Store, lengths: list[tuple[int, int] | None]
    ) -> None:
        super().__init__([])
        self.owner, self._lengths = owner, lengths
        self.store: _Store | None = store

    @property
    def shape(self) -> Sequence[int]:
        return self._filled(0).shape if self.store else self.read()[0].shape

    def _filled(self, index: int) -> Tensor:
        assert self.store
        x, length = self.store.tensors[index], self._lengths[index]
        return x.narrow(length[0], 0, length[1]) if length else x

    def read(self) -> list[Tensor]:
        if not self._tensors and self.store:
            self.store.take_turn()
            self._tensors = [self._filled(i).clone() for i in range(len(self._lengths))]
        if not self._tensors:
            raise Error("A later call has used this cache up. Copy it before that call.")
        return self._tensors

    def reorder(self, rows: Tensor) -> None:
        self.read()
        super().reorder(rows)
        self.__del__()

    def __del__(self) -> None:
        if self.store:
            self.owner.idle.append(self.store)
            self.store = None
