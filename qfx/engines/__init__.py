"""Engines: they compile and run what a builder built."""

import dataclasses
import importlib
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

import torch

from qfx.engines.base import Engine, Exporter, Traits
from qfx.engines.lowered import Lowered
from qfx.engines.pt2_file import ProgramFile
from qfx.engines.wrappers.bound import Runner
from qfx.errors import Error
from qfx.ir.numbers.target import CPU_ENGINES

# Each class, in a module that is imported only when it is used.
_ENGINES = {
    "openvino": "onnx.openvino.OpenVINO",
    "onnxruntime": "onnx.onnxruntime.OnnxRuntime",
    "migraphx": "migraphx.MIGraphX",
    "tensorrt": "tensorrt.TensorRT",
    "triton": "triton.Triton",
}
_SUFFIXES = {
    ".onnx": "onnx.file.OnnxFile",
    ".pt2": "pt2_file.ProgramFile",
    ".mxr": "migraphx.MxrFile",
    ".engine": "tensorrt.EngineFile",
}


def _class_taking(options: Mapping[str, object], place: str) -> type:
    module, _, name = place.rpartition(".")
    cls = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    known = [field.name for field in dataclasses.fields(cls)]
    if unknown := sorted(options.keys() - known):
        owner = getattr(cls, "name", module.partition(".")[0])
        raise Error(f"{owner} has no option {unknown[0]!r}. Its options are: {known}.")
    return cls


def get_engine(
    engine: Engine | str, options: Mapping[str, object], near: torch.device | None = None
) -> Engine:
    """An engine that is given by name and has the option `gpu` runs on `near`, if that is one."""
    if isinstance(engine, Engine):
        return dataclasses.replace(engine, **options) if options else engine  # type: ignore[type-var]
    if not isinstance(engine, str) or engine not in _ENGINES:
        raise Error(f"There is no engine {engine!r}. Use one of: {', '.join(_ENGINES)}.")
    cls = _class_taking(options, _ENGINES[engine])
    here = {"gpu": near.index} if near and near.type == "cuda" and hasattr(cls, "gpu") else {}
    return cls(**{**here, **options})


def with_rivals(engine: Engine) -> Engine:
    """The same engine, whose tuning also tries the other CPU engine, if that is installed."""
    if engine.name not in CPU_ENGINES or not vars(engine)["tune"] or vars(engine)["rivals"]:
        return engine
    shared = {name: getattr(engine, name) for name in ("threads", "verify")}
    others = [x for x in CPU_ENGINES if x != engine.name and find_spec(x)]
    return get_engine(engine, {"rivals": tuple(get_engine(name, shared) for name in others)})


def get_exporter(path: Path, options: Mapping[str, object]) -> Exporter | ProgramFile:
    if path.suffix.lower() not in _SUFFIXES:
        raise Error(
            f"Cannot tell a format from the name {path.name!r}. End it with one of "
            f"{', '.join(_SUFFIXES)}, or use `qfx.save` for a .qfx file."
        )
    if path.suffix.lower() == ".onnx":  # An exporter is given only a draft's name.
        options = {"data_file": f"{path.name}.data", **options}
    return _class_taking(options, _SUFFIXES[path.suffix.lower()])(**options)


__all__ = ["Engine", "Lowered", "Runner", "Traits"]
