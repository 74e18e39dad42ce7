"""Post-training quantization for PyTorch, built as a small compiler."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from qfx import passes
    from qfx.api import capture, convert, export, load, lower, prepare, quantize, save
    from qfx.bridges.quantizer import Quantizer as Quantizer
    from qfx.drivers.budget import Budget
    from qfx.errors import Error, Warning
    from qfx.ir.calls.cache import Cache
    from qfx.ir.numbers.annotations import annotate
    from qfx.ir.numbers.spec import Spec
    from qfx.passes import Pipeline
    from qfx.report import compare, inspect
    from qfx.targets import Target, get_target

__version__ = "0.1.0"
__all__ = [
    "Budget",
    "Cache",
    "Error",
    "Pipeline",
    "Spec",
    "Target",
    "Warning",
    "annotate",
    "capture",
    "compare",
    "convert",
    "export",
    "get_target",
    "inspect",
    "load",
    "lower",
    "passes",
    "prepare",
    "quantize",
    "save",
]

# Each name is imported when it is first used, so that `qfx --help` does not wait for PyTorch.
_HOMES = {
    "errors": "Error Warning",
    "ir.numbers.annotations": "annotate",
    "ir.calls.cache": "Cache",
    "ir.numbers.spec": "Spec",
    "targets": "Target get_target",
    "passes": "Pipeline",
    "report": "compare inspect",
    "drivers.budget": "Budget",
    "bridges.quantizer": "Quantizer",  # Not in `__all__`, as `import *` must not need torchao.
    "api": "capture convert export load lower prepare quantize save",
}


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"qfx.{home}"), name)
    if name == "passes":
        return importlib.import_module("qfx.passes")
    raise AttributeError(f"module 'qfx' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
