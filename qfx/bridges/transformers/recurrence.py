"""Stand-ins that trace a recurrent module's code for one token, with all the tokens as rows."""

import collections
import contextlib
import functools
import inspect
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qfx.bridges.transformers.layouts import Path, at, parts_of, put, state_in
from qfx.capturing import loops
from qfx.ir.types import Anything, Function


def stand_ins(
    model: nn.Module, cache: object, fixed: Sequence[Path], step: Function
) -> dict[nn.Module, Function]:
    """The modules that change these tensors of the cache during `step`, each as a loop.

    A short convolution has state too, but needs no loop.
    """
    before = dict[nn.Module, dict[Path, Tensor]]()
    writers = collections.defaultdict[Path, list[nn.Module]](list)

    def note(module: nn.Module, *_: object) -> None:
        before[module] = {path: x.clone() for path, x in state_in(cache).items() if path in fixed}

    def compare(module: nn.Module, *_: object) -> None:
        for path, old in before.pop(module).items():
            if not (torch.equal(old, at(cache, path)) or _holds(module, writers[path])):
                writers[path].append(module)

    with contextlib.ExitStack() as hooks:
        for module in (x for x in model.modules() if fixed and takes_cache(x)):
            hooks.enter_context(module.register_forward_pre_hook(note))
            hooks.enter_context(module.register_forward_hook(compare))
        if fixed:
            step()
    looping = {x for path, found in writers.items() for x in found if "conv" not in str(path)}
    return {
        module: functools.partial(
            _token_by_token,
            type(cache),
            {path: len(found) > 1 for path, found in writers.items() if _holds(module, found)},
        )
        for module in looping
    }


def starts(model: nn.Module, kind: type, paths: Sequence[Path], call: Function) -> list[float]:
    """What each tensor of a cache is filled with, if a call without one makes them all at once."""
    seen: list[dict[Path, Tensor]] = []

    def note(_: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        for cache in (x for x in (*args, *kwargs.values()) if type(x) is kind and not seen):
            seen.append({path: x.unique() for path, x in state_in(cache).items()})

    with contextlib.ExitStack() as hooks:
        for module in filter(takes_cache, model.modules()):
            hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        call()
    values = [own[path] for own in seen for path in paths if len(own.get(path, ())) == 1]
    return list(map(float, values)) if len(values) == len(paths) and any(values) else []


def takes_cache(module: nn.Module) -> bool:
    names = inspect.signature(module.forward).parameters
    return any("cache" in name or "past" in name or name == "state" for name in names)


def _holds(module: nn.Module, others: Sequence[nn.Module]) -> bool:
    return not {*module.modules()}.isdisjoint(others)


class _Slices:
    """Stands for a state that several layers share, of which each reads and writes its own part."""

    def __init__(self, whole: Tensor, tokens: int) -> None:
        self._whole, self._tokens, self._read = whole, tokens, dict[str, Tensor]()

    def __getitem__(self, index: Anything) -> Tensor:
        self._read[repr(index)] = part = self._whole[index].clone()
        return loops.BEFORE(part, self._tokens)

    def __setitem__(self, index: Anything, new: Tensor) -> None:
        self._whole[index] = loops.AFTER(self._read[repr(index)], new)


class _RowsApart(TorchFunctionMode):
    """Code that holds for one row may combine (rows, n) with (…, 1, n). The rows stay first."""

    def __torch_function__(
        self, op: Function, _: object, args: Sequence[Anything] = (), kwargs: Anything = None
    ) -> object:
        if op in (Tensor.add, Tensor.mul) and {getattr(x, "ndim", 0) for x in args} == {2, 3}:
            flat, wide = sorted(args, key=Tensor.dim)
            if isinstance(flat.shape[0], torch.SymInt) and str(wide.shape[1]) == "1":
                args = [x[:, None] if x is flat else x for x in args]
        return op(*args, **(kwargs or {}))


def _token_by_token(
    kind: type, shared: Mapping[Path, bool], own: Function, *args: object, **kwargs: object
) -> object:
    """`shared` has the module's states, and says whether other layers have parts of each."""
    given = [*args, *kwargs.values()]
    cache = next(x for x in given if type(x) is kind and parts_of(x))
    rows, tokens = next(x for x in given if isinstance(x, Tensor) and x.ndim == 3).shape[:2]

    def as_rows(x: Anything) -> object:
        if type(x) is tuple:
            return tuple(map(as_rows, x))
        if not (isinstance(x, Tensor) and x.ndim in (2, 3)):
            return x
        new = (
            x if str(x.shape[1]) == str(tokens) else x[:, -tokens:]
        )  # A mask has the old ones too.
        return new.expand(rows, tokens, *x.shape[2:]).flatten(0, 1)[:, None]

    def as_tokens(x: Anything) -> object:
        if type(x) is tuple:
            return tuple(map(as_tokens, x))
        is_own = isinstance(x, Tensor) and x.ndim > 2 and x.shape[1] == 1
        return x.reshape(rows, tokens, *x.shape[2:]) if is_own else x

    state = {path: at(cache, path) for path in shared}
    for path, x in state.items():
        put(cache, path, _Slices(x, tokens) if shared[path] else loops.BEFORE(x, tokens))
    with _RowsApart():
        result = own(*map(as_rows, args), **{name: as_rows(x) for name, x in kwargs.items()})
    for path, x in state.items():
        put(cache, path, x if shared[path] else loops.AFTER(x, at(cache, path)))
    return as_tokens(result)
