"""OpenVINO's builder: its fast forms, inside the rewrites that keep it from its faults."""

import functools

from qfx.engines.onnx.openvino.forms import Forms
from qfx.engines.onnx.openvino.rewrites import REWRITES
from qfx.ir.types import Function, Runtime


def _rewritten(primitive: str) -> Function:
    def method(self: Forms, *args: Runtime) -> Runtime:
        emit = functools.partial(getattr(Forms, primitive), self)
        for rewrite in reversed(REWRITES[primitive].values()):
            emit = functools.partial(rewrite, self, emit)
        return emit(*args)

    return method


class OpenVinoBuilder(Forms):
    """Each primitive that has rewrites is set below."""


for _primitive in REWRITES:
    setattr(OpenVinoBuilder, _primitive, _rewritten(_primitive))
