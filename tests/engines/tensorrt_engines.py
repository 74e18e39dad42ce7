"""The two ways in which tests run a TensorRT network: on a GPU, and read back on the CPU."""

import importlib.util
import os

import pytest
import torch

import qfx
from qfx.converters import build
from qfx.engines.tensorrt.binding import has_gpu
from qfx.engines.tensorrt.engine import TensorRT
from tests.engines.tensorrt_interpreter import evaluate
from tests.models import sqnr

# `tensorrt` itself builds only on a GPU.
CAN_BUILD = importlib.util.find_spec("tensorrt_rtx") or (
    has_gpu() and importlib.util.find_spec("tensorrt")
)
needs_tensorrt = pytest.mark.skipif(
    not CAN_BUILD and "CI" not in os.environ, reason="tensorrt-rtx is not installed"
)
needs_gpu = pytest.mark.skipif(not has_gpu(), reason="there is no NVIDIA GPU")


class ReadBack(TensorRT):
    """Builds the real engine, and then evaluates its network in place of loading it."""

    def device(self):
        return torch.device("cpu")

    def load(self, part, serialized):
        assert serialized
        return Interpreter(build(part, self.builder()))


class Interpreter:
    def __init__(self, built):
        self.built = built

    def __call__(self, inputs, outputs):
        results = evaluate(self.built, inputs)
        assert results.keys() == outputs.keys()
        for name, output in outputs.items():
            assert (results[name].shape, results[name].dtype) == (output.shape, output.dtype)
            output.copy_(results[name])

    def close(self):
        self.built = None


class OnGpu(TensorRT):
    """In the graph's own precision, so that results can be held to a tight tolerance."""

    def narrower(self, part):
        return []


on_both = pytest.mark.parametrize("engine", [ReadBack, pytest.param(OnGpu, marks=needs_gpu)])


def network_of(graph, **options):
    """The builder that holds a graph's one network."""
    lowered = qfx.lower(graph, engine=ReadBack(**options), strict=True)
    [part] = lowered.plan.parts
    return build(part.graph, lowered.engine.builder())


def assert_agrees(lowered, graph, model, x):
    """A few values that round the other way are far less than all values' rounding."""
    with torch.no_grad():
        assert sqnr(graph(x), lowered(x)) > sqnr(model(x), graph(x)) + 3
