"""The public names and their signatures, as data.

`python -m tests.public > tests/released.json` records them for a release.
"""

import dataclasses
import importlib
import inspect
import json

PACKAGES = [
    "qfx",
    *(f"qfx.{x}" for x in ["passes", "observers", "converters", "engines", "report", "testing"]),
]
OTHERS = {
    "qfx.targets": ["PRESETS", "Target", "get_target", "host_saturates"],
    "qfx.ir.roles": ["ROLES"],
    "qfx.ir.edit": ["add_constant", "constant_of"],
}


def parameters(function):
    """For each its name, its kind, and its default if that is a plain value."""

    def default(p):
        plain = p.default in (None, ()) or isinstance(p.default, int | float | str)
        return "required" if p.default is p.empty else repr(p.default) if plain else "optional"

    return [
        [p.name, p.kind.name, default(p)] for p in inspect.signature(function).parameters.values()
    ]


def is_ours(item):
    return getattr(item, "__module__", "").startswith("qfx.")


def entries(path, item):
    callable_ = inspect.isfunction(item) or (
        inspect.isclass(item) and inspect.isfunction(item.__init__)
    )
    yield path, parameters(item) if callable_ and is_ours(item) else None
    for base in filter(is_ours, item.__mro__) if inspect.isclass(item) else ():
        fields = (
            [field.name for field in dataclasses.fields(base)]
            if dataclasses.is_dataclass(base)
            else []
        )
        for name in {*vars(base), *fields}:
            if not name.startswith("_"):
                member = getattr(item, name, None)
                yield f"{path}.{name}", parameters(member) if inspect.isfunction(member) else None


def names():
    modules = {name: importlib.import_module(name).__all__ for name in PACKAGES} | OTHERS
    return {
        path: signature
        for module, offered in modules.items()
        for name in offered
        for path, signature in entries(
            f"{module}:{name}", getattr(importlib.import_module(module), name)
        )
    }


if __name__ == "__main__":
    lines = (f"{json.dumps(path)}: {json.dumps(found)}" for path, found in sorted(names().items()))
    print("{\n" + ",\n".join(lines) + "\n}")
