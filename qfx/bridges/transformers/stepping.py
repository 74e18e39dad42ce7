"""Capturing one step of a decoder, from its cache to the next."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.export import Dim

from qfx.bridges.transformers import caches, defaults, recurrence, stand_ins
from qfx.bridges.transformers.decoder import CACHE, KEPT, PAST_MASK, WINDOW_MASK, Decoder
from qfx.bridges.transformers.defaults import own_model
from qfx.bridges.transformers.facts import Facts
from qfx.bridges.transformers.layouts import PAST, Layout
from qfx.capturing import model as capturing
from qfx.capturing.dynamic_axes import Axes
from qfx.capturing.eval_mode import evaluating
from qfx.capturing.failure import quiet
from qfx.capturing.flat import Flat
from qfx.data.calls import Call
from qfx.errors import Error, summary
from qfx.ir import private
from qfx.ir.calls import conditions
from qfx.ir.module import Module
from qfx.ir.types import Anything

Free = Mapping[tuple[str, int], object]
"""The axes that vary, by their inputs' names."""

_TRIALS = (1, [1, 1]), (2, [4, 1, 2])  # Rows, and the tokens of each call.
_TOLERANCE = 1e-3  # A recurrence adds up in another order.


def axes_of(model: nn.Module, call: Call, free: Free) -> Axes:
    names = Flat(model, call).names
    return {(names.index(name), axis): dim for (name, axis), dim in free.items() if name in names}


class Stepping:
    """It raises an Error that says why, if no graph can keep the model's cache."""

    def __init__(self, model: Anything, kind: type[Decoder], given: dict[str, Tensor]) -> None:
        self._model, self._kind, self._given = model, kind, given
        self._name = caches.argument_name(type(own_model(model))) or CACHE
        output = functools.cache(lambda *sizes: self._called(self._tokens(*sizes)))
        positions, facts = given.get(kind.positions), Facts.of(model, type(output(2, PAST)), {})
        facts.planes = (
            min(len(positions), 3) if positions is not None and positions.ndim == 3 else 0
        )
        self.interface = interface = kind(facts, tuple(given))
        self._layout = layout = Layout.of(
            lambda *sizes: interface.unwrap(output(*sizes).get(self._name)),
            facts.limits.get(kind.ids),
        )
        if not layout.is_plain:
            windowed = [i for i, path in enumerate(layout.growth) if path in layout.windows]
            window = max(layout.windows.values(), default=0)
            first = functools.partial(self._called, self._tokens(1, PAST))
            starts = recurrence.starts(model, type(layout.cache), list(layout.growth), first)
            facts.form = caches.Form(list(layout.growth.values()), windowed, window, starts)
        prefix = kind.ids.removesuffix("input_ids") if kind.rank == 2 else ""
        probe = (
            given if kind.rank == 2 else {"input_ids": torch.arange(2, 8).to(model.device)[None]}
        )
        facts.defaults |= defaults.found_in(
            model, probe, prefix, self._name if interface.attends else None
        )
        facts.defaults |= defaults.found_in(model, probe) if prefix else {}
        if unknown := ({kind.mask, kind.positions} & interface.parameters) - facts.defaults.keys():
            raise Error(f"The model makes up {min(unknown)} in a way that qfx does not know.")
        facts.defaults.setdefault(kind.mask, "ones")

    def _tokens(self, rows: int, count: int, start: int = 0) -> dict[str, Tensor]:
        """Some of the batch's, in any number, with whatever else it has for those rows."""
        kind, ids = self._kind, self._given[self._kind.ids]
        picked = torch.arange(rows, device=ids.device) % len(ids)
        own = {k: x[picked] for k, x in self._given.items() if k not in (kind.mask, kind.positions)}
        columns = (-1 - torch.arange(start, start + count, device=ids.device)) % ids.shape[1]
        return own | {kind.ids: own[kind.ids][:, columns]}

    def _called(self, given: Mapping[str, object]) -> Anything:
        try:
            with evaluating(self._model), quiet(), torch.random.fork_rng(devices=[]):
                return self._model(**given, use_cache=True, return_dict=True)
        except Exception as error:  # The capture without a cache names the model's own fault.
            raise Error(summary(error)) from error

    def capture(self, free: Free) -> tuple[Module, list[Tensor]]:
        """The graph, with its interface, and its example."""
        model, call, layout = self._model, self._example(), self._layout
        flat, growth = Flat(model, call, self._step), iter(layout.growth.values())
        for name, x in zip(flat.names, flat.example(), strict=True):
            tokens = x.ndim == 2 or name in (self._kind.ids, self._kind.positions)
            length = next(growth) if name.startswith(CACHE) else int(tokens)
            free = {(name, 0): Dim.AUTO, (name, length or 0): Dim.AUTO, **free}
        cache = layout.holding(layout.example(2), PAST)
        given = self._tokens(2, 1, PAST) | {self._name: self.interface.wrap(cache)}
        fixed = [path for path, axis in layout.growth.items() if axis is None]
        loops = recurrence.stand_ins(model, cache, fixed, functools.partial(self._called, given))
        with stand_ins.standing_in(loops):
            axes = axes_of(model, call, free)
            graph = capturing.capture(model, call, axes, batch=False, invoke=self._step)
        # The library asks whether a window has dropped tokens, but only to leave a mask out.
        sizes = {("size", i, 1) for i, name in enumerate(flat.names) if name == WINDOW_MASK}
        known = graph.signature.conditions
        kept = (c for c in known if c[0] == "Equality" or sizes.isdisjoint(conditions.sizes_in(c)))
        graph.change_signature(interface=self.interface, conditions=tuple(kept))
        self._try(graph)
        return graph, flat.example()

    def _example(self) -> Call:
        kind, interface, own = self._kind, self.interface, dict(self._given)
        ids = own[kind.ids]
        (rows, new), like = ids.shape[:2], ids if kind.rank == 2 else ids.new_zeros(0).long()
        own[kind.mask] = own.get(kind.mask, like.new_ones(rows, new)).to(like.dtype)
        own[PAST_MASK] = like.new_ones(rows, PAST)
        own |= {WINDOW_MASK: like.new_ones(rows, PAST)} if self._layout.windows else {}
        counting = torch.arange(new, device=ids.device)
        if kind.positions in interface.parameters:
            own[kind.positions] = interface.by_row(counting[None], rows).contiguous()
        if KEPT in interface.parameters:
            own[KEPT] = counting
        if (limit := interface.facts.limits.get(kind.ids)) and new + PAST > limit >= new:
            for name in own.keys() & {kind.ids, kind.mask, kind.positions, KEPT}:
                own[name] = own[name].narrow(int(name != KEPT), 0, new - PAST)
        return Call((), {**own, CACHE: self._layout.example(rows)})

    def _step(self, model: nn.Module, _: object, given: dict[str, Anything]) -> dict[str, object]:
        """The call that is captured."""
        kind, layout = self._kind, self._layout
        state, past, ids = given.pop(CACHE), given.pop(PAST_MASK), given[kind.ids]
        window = given.pop(WINDOW_MASK, past)
        alike = [given[name] for name in (kind.mask, kind.positions) if name in given]
        for x in (*alike, past, window, *state):
            private.assume(x.shape[0] == ids.shape[0])
        for x in alike:
            private.assume(x.shape[1] == ids.shape[1])
        for x, (path, axis) in zip(state, layout.growth.items(), strict=True):
            if axis:
                private.assume(
                    x.shape[axis] == (window if path in layout.windows else past).shape[1]
                )
        if self.interface.attends:
            given[kind.mask] = torch.cat([past, given[kind.mask]], 1)
        if self.interface.facts.planes:
            given[kind.positions] = given[kind.positions].movedim(2, 0)
        given[self._name] = self.interface.wrap(own := layout.holding(state, past.shape[1]))
        output = model(**given, use_cache=True, return_dict=True)
        state[:] = layout.tensors_in(own)
        return self.interface.fields(output)

    def _masks(self, rows: int, count: int) -> dict[str, Tensor]:
        """Of several rows, the first is padded."""
        mask = torch.ones(rows, count, dtype=torch.long, device=self._given[self._kind.ids].device)
        mask[0, 0] = rows == 1
        return {self._kind.mask: mask} if self._kind.mask in self.interface.parameters else {}

    def _try(self, graph: Module) -> None:
        """Export takes each size to be 2 or more, and the model may start from another state."""
        for rows, counts in _TRIALS:
            ours, theirs, start = dict[Anything, object](), dict[Anything, object](), 0
            for count in counts:
                given, start = self._tokens(rows, count, start), start + count
                masks = self._masks(rows, start)
                given |= (
                    masks
                    if self.interface.attends
                    else {k: x[:, -count:] for k, x in masks.items()}
                )
                try:
                    expected = self._called(given | theirs)
                except Error:  # Only the graph's failure is a difference that anyone could meet.
                    break
                try:
                    with evaluating(graph), quiet():
                        actual = graph(**given, **ours, use_cache=True)
                except Exception as error:
                    raise Error(f"For {count} tokens it fails: {summary(error)}") from error
                # Some models lose their own state when they get several more tokens.
                whole = functools.partial(self._called, self._tokens(rows, start) | masks)
                if not (_alike(expected, actual) or _alike(whole(), actual)):
                    raise Error(
                        "The model's code treats one token, or an empty cache, unlike more."
                    )
                theirs, ours = ({self._name: x[self._name]} for x in (expected, actual))


def _alike(expected: Mapping[str, Tensor], actual: Mapping[str, Tensor]) -> bool:
    a, b = (next(iter(x.values())) for x in (expected, actual))
    return capturing.close(a[:, -1], b[:, -1], max(capturing.tolerance_for(a), _TOLERANCE))
