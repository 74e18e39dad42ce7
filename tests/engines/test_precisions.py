"""Choosing a narrower float by the check."""

import pytest
import torch
from torch import nn

import qfx
from qfx.engines.migraphx.engine import MIGraphX, why_not_in_float8
from qfx.engines.onnx.openvino import engine as openvino
from qfx.engines.wrappers import layers_of
from qfx.targets import host_saturates
from tests.engines import migraphx_library
from tests.engines.tensorrt_engines import ReadBack, needs_tensorrt
from tests.models import Function, sqnr

pytestmark = pytest.mark.usefixtures("no_gradients")


class NarrowTensorRT(ReadBack):
    def narrower(self, part):
        return ["float16"]


class NarrowMIGraphX(MIGraphX):
    narrower = NarrowTensorRT.narrower


GPU_ENGINES = pytest.mark.parametrize(
    "engine",
    [
        pytest.param(NarrowTensorRT, marks=needs_tensorrt),
        pytest.param(lambda: NarrowMIGraphX(target="ref"), marks=migraphx_library.needed),
    ],
)


def chosen(fast):
    [part] = fast.plan.parts
    *_, bound = layers_of(part.program)
    return bound._engine.precision, qfx.inspect(fast).remarks


@GPU_ENGINES
@pytest.mark.parametrize(
    "between, reason",
    [
        (lambda y, steps: y.tanh(), None),
        (lambda y, steps: (y * 3e4).tanh(), "too near to its largest value"),
        (lambda y, steps: y + (steps * 0.1).sin(), "turns integers into floats"),
        (lambda y, steps: (y + 3000) - 3000, "dB from the graph's"),
    ],
)
def test_float16_is_the_default_only_where_it_is_harmless(between, reason, engine):
    layers = nn.Linear(32, 32), nn.Linear(32, 16)
    model = Function(lambda x, steps, f, g: g(between(f(x), steps)), *layers)
    inputs = torch.randn(32, 32), torch.randint(9, (32, 1))
    graph = qfx.quantize(model, [inputs], target="tensorrt", effort=0)
    fast = qfx.lower(graph, engine=engine(), strict=True)
    assert sqnr(model(*inputs), fast(*inputs)) > sqnr(model(*inputs), graph(*inputs)) - 1
    precision, remarks = chosen(fast)
    assert (precision is None and reason in remarks[0]) if reason else precision == "float16"


@pytest.mark.parametrize("offset", [0, 300])
def test_an_int8_transformer_is_in_bfloat16_if_the_cpu_has_it_and_it_costs_nothing(offset):
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    model = Function(
        lambda x, f, g: g(f(x) + offset), layer, nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32))
    )
    graph, x = qfx.quantize(model, [*torch.randn(4, 4, 20, 32)]), torch.randn(4, 20, 32)
    fast = qfx.lower(graph, strict=True)
    assert sqnr(model(x), fast(x)) > sqnr(model(x), graph(x)) - 1
    able = openvino._has_bfloat16() and not host_saturates()
    assert chosen(fast)[0] == ("bfloat16" if able and not offset else None)


@pytest.mark.parametrize("gfx", ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"])
def test_migraphxs_fp8_preset_is_the_format_that_every_gpu_with_fp8_multiplies(gfx):
    why = why_not_in_float8(qfx.get_target("migraphx-fp8").weight.dtype, gfx)
    assert "target='migraphx'" in why if gfx in ("gfx90a", "gfx1100") else why is None
    assert (why_not_in_float8(torch.float8_e4m3fnuz, gfx) is None) == (gfx == "gfx942")
