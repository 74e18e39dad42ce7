import importlib.util
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name.isidentifier() and name[0] != "_" and importlib.util.find_spec(f"qfx.ir.{name}"):
        return importlib.import_module(f"qfx.ir.{name}")
    raise AttributeError(f"module 'qfx.ir' has no attribute {name!r}")
