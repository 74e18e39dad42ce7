"""Noticing, and undoing, what a call writes into the Python objects that it is given."""

import collections
import copyreg
import dataclasses
import enum
import functools
import logging
import pathlib
import types
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

_VALUES = (type(None), int, float, complex, str, bytes)
# These hold no state of a model's, and some keep caches that change when they are only read.
_CLOSED = (*_VALUES, torch.Tensor, type, types.ModuleType, enum.Enum, logging.Logger, pathlib.Path)


@dataclasses.dataclass(frozen=True)
class Change:
    """What one object's items, or its attributes, were and are."""

    name: str
    before: dict[Any, Any]
    after: dict[Any, Any]


class Snapshot:
    """Shallow copies of all that some named objects reach. As a context, it restores them on exit.

    The objects themselves are not copied, since a model may compare them by identity.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._copies: list[tuple[str, Any, Any, dict[Any, Any]]] = []
        seen, pending = set[int](), collections.deque(roots.items())
        while pending:
            name, item = pending.popleft()
            if isinstance(item, _CLOSED) or id(item) in seen:
                continue
            seen.add(id(item))
            for read in (_items, _attributes):
                parts = read(item)
                self._copies.append((name, item, read, parts))
                pending += ((f"{name[:200]}.{key}", part) for key, part in parts.items())

    def changes(self) -> list[Change]:
        return [Change(name, old, read(item)) for name, item, read, old in self._changed()]

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        for _name, item, read, old in self._changed():
            (_restore_items if read is _items else _restore_attributes)(item, old)

    def _changed(self) -> Iterator[tuple[str, Any, Any, dict[Any, Any]]]:
        for name, item, read, old in self._copies:
            new = read(item)
            if list(old) != list(new) or not all(map(same, old.values(), new.values())):
                yield name, item, read, old


def same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, _VALUES) and a == b)


def _items(item: Any) -> dict[Any, Any]:
    if isinstance(item, dict | collections.UserDict):
        return dict(item.items())
    if isinstance(item, list | tuple | collections.deque | bytearray):
        return dict(enumerate(item))
    if isinstance(item, set):
        return {id(part): part for part in sorted(item, key=id)}
    if isinstance(item, np.ndarray) and item.flags.writeable and not item.dtype.hasobject:
        return {"data": item.tobytes()}
    # A callback writes to what it is bound to.
    if isinstance(item, types.MethodType | types.BuiltinMethodType):
        return {"__self__": item.__self__}
    if isinstance(item, functools.partial):
        return {"func": item.func, "args": item.args, "keywords": item.keywords}
    if isinstance(item, types.FunctionType):
        return dict(zip(item.__code__.co_freevars, item.__closure__ or (), strict=True))
    return {}


def _attributes(item: Any) -> dict[str, Any]:
    cls = type(item)
    slots = ["cell_contents"] if cls is types.CellType else copyreg._slotnames(cls)  # type: ignore[attr-defined]
    found = dict(getattr(item, "__dict__", {}))
    for name in slots:
        try:
            found[name] = object.__getattribute__(item, name)
        except (AttributeError, ValueError):  # It is not set yet.
            continue
    cached = functools.cached_property
    return {k: v for k, v in found.items() if not isinstance(getattr(cls, k, None), cached)}


def _restore_items(item: Any, old: dict[Any, Any]) -> None:
    if isinstance(item, np.ndarray):
        item[...] = np.frombuffer(old["data"], item.dtype).reshape(item.shape)
        return
    item.clear()
    if isinstance(item, MutableMapping):
        item.update(old)
    else:
        (item.update if isinstance(item, set) else item.extend)(old.values())


def _restore_attributes(item: Any, old: dict[str, Any]) -> None:
    for name in _attributes(item):
        object.__delattr__(item, name)
    for name, value in old.items():
        object.__setattr__(item, name, value)
