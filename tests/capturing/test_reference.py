"""Graphs from `convert_to_reference_fx`, against what they compute in PyTorch."""

import pytest
import torch
from torch import nn
from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

import qfx
from qfx.report.noise import Noise

pytestmark = pytest.mark.filterwarnings("ignore:torch.quantize_per", "ignore:Please use quant_min")


class Net(nn.Module):
    def __init__(self, functional):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
        self.conv, self.head = nn.Conv2d(8, 8, 1), nn.Linear(8, 4)
        self.weight = nn.Parameter(torch.randn(4, 4)) if functional else None

    def forward(self, x):
        x = self.stem(x)
        x = nn.functional.adaptive_avg_pool2d(x + self.conv(x), 1)
        x = self.head(x.view(x.size(0), -1))
        return x if self.weight is None else nn.functional.linear(x, self.weight)


@pytest.fixture(scope="module", params=["x86", "qnnpack"])
def case(request):
    torch.manual_seed(0)
    x = torch.randn(8, 3, 8, 8)
    prepared = quantize_fx.prepare_fx(
        Net(functional=request.param == "qnnpack").eval(),
        get_default_qconfig_mapping(request.param),
        (x,),
    )
    prepared(x)
    return quantize_fx.convert_to_reference_fx(prepared).requires_grad_(False), x


def sqnr(expected, actual):
    return Noise().add([expected], [actual]).sqnr


def test_capture_keeps_every_rounding(case):
    reference, x = case
    graph = qfx.capture(reference, x)
    assert torch.equal(graph(x[:3]), reference(x[:3]))
    assert qfx.inspect(graph).int8_share == 1


def test_it_is_lowered_in_its_first_call(case):
    reference, x = case
    fast = qfx.lower(reference, engine="onnxruntime", strict=True)
    with pytest.raises(qfx.Error, match="Call it once"):
        qfx.inspect(fast)
    for batch in (x, torch.randn(2, 3, 10, 12)):
        assert sqnr(reference(batch), fast(batch)) > 35
    assert qfx.inspect(fast).executed_int8_share > 0.9


def test_the_backend_gets_it_as_one_int8_graph(case, monkeypatch):
    from qfx.engines.dynamo import backends

    reference, x = case
    made, lowered = [], backends.Lowered
    monkeypatch.setattr(backends, "Lowered", lambda *a: made.append(lowered(*a)) or made[-1])
    torch.compiler.reset()
    compiled = torch.compile(reference, backend="qfx", fullgraph=True, options={"strict": True})
    assert sqnr(reference(x), compiled(x)) > 35
    assert [qfx.inspect(one.graph).int8_share for one in made] == [1]


def test_a_quantized_tensor_that_is_not_dequantized_is_refused():
    class Leaks(nn.Module):
        def forward(self, x):
            return torch.quantize_per_tensor(x, 0.1, 3, torch.quint8)

    with pytest.raises(qfx.Error, match="is returned or computed on"):
        qfx.capture(Leaks(), torch.randn(2, 3))
