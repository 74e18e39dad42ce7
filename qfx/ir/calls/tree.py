"""The nesting of a model's arguments and results around their tensors.

PyTorch's pytrees know only registered classes, and loading one imports the modules that it
names. A `Tree` takes any object apart, and is plain data once its classes are dropped.
"""

import collections
import copyreg
import dataclasses
import enum
import functools
import types
from collections.abc import Hashable, Iterable, Iterator, Mapping

import torch

from qfx.errors import Error
from qfx.ir.calls.cache import Cache
from qfx.ir.types import Anything, Runtime

_LEAVES = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_SEQUENCES = (tuple, list, collections.deque)


@dataclasses.dataclass(frozen=True)
class Tree:
    """One of: a "leaf"; a "constant" `value`; a "tuple", "list", "dict" or "object" of children.

    A container's `value` is its class, or None after loading, when a stand-in takes its place.
    """

    kind: str
    value: Anything = None
    keys: tuple[Hashable, ...] = ()
    children: tuple["Tree", ...] = ()

    @staticmethod
    def of(item: Anything, name: str, leaves: list[tuple[str, Runtime]]) -> "Tree":
        """Describe `item`, and append its tensors to `leaves`, each with its name."""
        if isinstance(item, _LEAVES):
            leaves.append((name, item))
            return Tree("leaf")
        kind, parts = _open(item)
        if kind == "constant":
            return Tree(kind, item)
        if name.count(".") > 32:
            raise Error(f"{name[:60]}… nests without end. Use tensors in tuples, lists or dicts.")
        found = len(leaves)
        children = tuple(Tree.of(part, f"{name}.{key}", leaves) for key, part in parts.items())
        if kind == "object" and len(leaves) == found:
            return Tree("constant", item)
        cls: object = type(item)
        if cls is collections.defaultdict:
            cls = functools.partial(cls, item.default_factory)
        elif cls is collections.deque:
            cls = functools.partial(cls, maxlen=item.maxlen)
        return Tree(kind, cls, tuple(parts), children)

    def paths(self, name: str) -> list[str]:
        """The name of each leaf, as `of` gives it."""
        parts = zip(self.keys, self.children, strict=True)
        inner = [path for key, child in parts for path in child.paths(f"{name}.{key}")]
        return [name] if self.kind == "leaf" else inner

    def flatten(self, item: object, name: str, leaves: list[Runtime]) -> None:
        """Append the tensors of an `item` that must have this structure."""
        if self.kind == "leaf":
            leaves.append(item)
        elif self.kind == "constant":
            if isinstance(item, torch.Tensor) or (item is not self.value and item != self.value):
                raise Error(
                    f"The graph was captured with {name}={self.value!r}, which is now a part of "
                    "it. Pass that value, or capture the model with the new one."
                )
        else:
            item = item.tensors if isinstance(item, Cache) else item
            parts = _open(item)[1]
            if isinstance(item, _SEQUENCES):
                fits = len(item) == len(self.keys)
                parts = dict(zip(self.keys, item, strict=True)) if fits else {}
            if len(parts) != len(self.keys) or any(key not in parts for key in self.keys):
                raise Error(f"Pass {name} as it was captured: a {self.kind} of {list(self.keys)}.")
            for key, child in zip(self.keys, self.children, strict=True):
                child.flatten(parts[key], f"{name}.{key}", leaves)

    def update(self, item: Anything, leaves: Iterator[object], seen: dict[int, bool]) -> object:
        """Put each leaf that is not None in its place in `item`, and return it, or a new tuple."""
        if self.kind in ("leaf", "constant"):
            new = next(leaves) if self.kind == "leaf" else None
            return item if new is None else new
        if isinstance(item, Cache):
            self.update(item.tensors, leaves, seen)
            return item
        ordered = isinstance(item, _SEQUENCES)
        old: dict[Hashable, object] = dict(enumerate(item)) if ordered else _open(item)[1]
        pairs = zip(old if ordered else self.keys, self.children, strict=True)
        parts = {key: child.update(old[key], leaves, seen) for key, child in pairs}
        changed = {key: part for key, part in parts.items() if part is not old[key]}
        if changed and isinstance(item, tuple):
            return getattr(type(item), "_make", type(item))(parts.values())
        if id(item) in seen and (changed or seen[id(item)]):
            raise Error("The model writes to a container that it was given twice. Pass a copy.")
        seen[id(item)] = bool(changed)
        for key, part in changed.items():
            if ordered or isinstance(item, Mapping):
                item[key] = part
            else:
                object.__setattr__(item, str(key), part)
        return item

    def build(self, leaves: Iterator[object]) -> Anything:
        if self.kind == "leaf":
            return next(leaves)
        if self.kind == "constant":
            return self.value
        cls, items = self.value, [child.build(leaves) for child in self.children]
        if self.kind == "list":
            return cls(items) if isinstance(cls, functools.partial) else items
        if self.kind == "tuple":
            if not self.keys or self.keys[0] == 0:
                return tuple(items) if cls in (None, tuple) else cls(items)
            return cls(*items) if cls else _Fields(items, self.keys)
        fields = dict(zip(self.keys, items, strict=True))
        if self.kind == "dict":
            if cls is not None and dataclasses.is_dataclass(cls):
                return self.value(**{str(key): item for key, item in fields.items()})
            return _Record(fields) if cls is None else fields if cls is dict else _like(cls, fields)
        cls = cls or types.SimpleNamespace
        base: Anything = types.SimpleNamespace if issubclass(cls, types.SimpleNamespace) else object
        result = base.__new__(cls)
        for key, item in fields.items():
            object.__setattr__(result, str(key), item)
        return result


def _open(item: object) -> tuple[str, dict[Hashable, object]]:
    if isinstance(item, _SEQUENCES):
        keys = getattr(item, "_fields", range(len(item)))
        return "tuple" if isinstance(item, tuple) else "list", dict(zip(keys, item, strict=True))
    if isinstance(item, Mapping):
        return "dict", dict(item.items())
    if callable(item) or isinstance(item, enum.Enum | types.ModuleType | torch.Tensor):
        return "constant", {}
    slots = copyreg._slotnames(type(item))  # type: ignore[attr-defined]
    fields = {name: getattr(item, name) for name in slots if hasattr(item, name)}
    fields |= getattr(item, "__dict__", {})
    return "object" if fields else "constant", fields


def _like(cls: type, fields: dict[Hashable, object]) -> object:
    result = cls()
    result.update(fields)
    return result


class _Record(dict):
    """Stands in for a dict subclass, such as a Hugging Face output: by key, name or position."""

    def __getattr__(self, name: str) -> object:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, key: object) -> object:
        if not isinstance(key, int):
            raise KeyError(key)
        return list(self.values())[key]


class _Fields(tuple):
    """Stands in for a named tuple, without making a class from names in a file."""

    _fields: tuple[Hashable, ...] = ()

    def __new__(cls, items: Iterable[object] = (), fields: tuple[Hashable, ...] = ()) -> "_Fields":
        self = super().__new__(cls, items)
        self._fields = fields
        return self

    def __getattr__(self, name: str) -> object:
        if name not in self._fields:
            raise AttributeError(name)
        return self[self._fields.index(name)]


def tensors_in(item: object) -> list[torch.Tensor]:
    leaves: list[tuple[str, Runtime]] = []
    Tree.of(item, "", leaves)
    return [leaf for _, leaf in leaves]
