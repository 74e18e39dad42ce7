"""An ONNX file on ONNX Runtime just as it is, such as one that `qfx.export` wrote."""

import dataclasses
from pathlib import Path

import numpy as np
import torch
from torch import nn

from qfx.engines import Engine
from qfx.engines.onnx.onnxruntime import OnnxRuntime
from qfx.errors import Error
from qfx.formats.atomic import check_exists
from qfx.formats.onnx_import import OnnxInput
from qfx.ir.types import Handle
from qfx.targets import host_saturates

_NUMPY_NAMES = {"float": "float32", "double": "float64"}


class OnnxFileModule(nn.Module):
    def __init__(self, path: Path, engine: Engine) -> None:
        super().__init__()
        check_exists(path)
        assert isinstance(engine, OnnxRuntime)
        if host_saturates():  # This entry chooses int8 kernels that do not saturate.
            config = {"session.x64quantprecision": "1", **engine.config}
            engine = dataclasses.replace(engine, config=config)
        self.engine, self._session = engine, engine.load(str(path)).session
        self.inputs = {x.name: _declared(x) for x in self._session.get_inputs()}

    def forward(self, *args: torch.Tensor, **kwargs: torch.Tensor) -> list[torch.Tensor]:
        given = dict(zip(self.inputs, args, strict=False)) | kwargs
        if given.keys() != self.inputs.keys():
            raise Error(f"The file takes {list(self.inputs)}, not {list(given)}.")
        arrays = {name: x.numpy() for name, x in given.items()}
        return [torch.from_numpy(x) for x in self._session.run(None, arrays)]


def _declared(x: Handle) -> OnnxInput:
    name = x.type.removeprefix("tensor(").removesuffix(")")
    dtype = torch.from_numpy(np.empty(0, _NUMPY_NAMES.get(name, name))).dtype
    return OnnxInput(x.name, tuple(n if isinstance(n, int) else None for n in x.shape), dtype)
