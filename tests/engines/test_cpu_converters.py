import pytest
import torch

import qfx
from bench.coverage import tiny
from qfx.converters.table import CONVERTERS, dry_run
from qfx.engines import Lowered
from qfx.engines.plan import specialize
from tests.bridges.language_models import tokens
from tests.converters import harness
from tests.models import Experts
from tests.testing.engines import NO_KERNEL, DynamicOnnxRuntime, DynamicOpenVINO

ENGINES = ["openvino", "onnxruntime"]


@pytest.mark.parametrize("engine", [*ENGINES, DynamicOpenVINO(), DynamicOnnxRuntime()], ids=str)
@pytest.mark.parametrize("name", harness.CASES)
def test_float_case_agrees_with_the_model(name, engine):
    harness.check_float(name, engine)


@pytest.mark.filterwarnings(NO_KERNEL)
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("target", ["cpu-avx2", "cpu-vnni", "qnnpack", "tensorrt"])
@pytest.mark.parametrize("name", harness.QUANTIZED)
def test_quantized_case_agrees_with_its_graph(name, target, engine):
    harness.check_quantized(name, engine, target)


@pytest.mark.parametrize("engine", [DynamicOpenVINO(), DynamicOnnxRuntime()], ids=str)
def test_views_convert_without_being_canonicalized(engine):
    x, lowered = harness.sample("views", 3), Lowered(harness.captured("views"), engine, strict=True)
    torch.testing.assert_close(lowered(x), harness.CASES["views"][0](x))


def test_the_cases_use_every_converter(monkeypatch):
    """By overload, and only where the converter runs: a node that is folded does not count."""
    graphs = [qfx.lower(harness.captured(name)).graph for name in harness.EVERY]
    graphs += [harness.quantized("linear", x) for x in ("cpu", "cpu-dynamic", "tensorrt-fp8")]
    recurrent = qfx.capture(tiny.decoder("mamba"), tokens())
    graphs += [qfx.lower(x).graph for x in (recurrent, qfx.capture(Experts(), torch.ones(3, 64)))]
    graphs += [qfx.quantize(torch.nn.Linear(16, 4), torch.ones(2, 16), target="nvfp4", effort=0)]
    unused = set(CONVERTERS)

    def counted(op, convert):
        return lambda *args: unused.discard(op) or convert(*args)

    for op, convert in CONVERTERS.items():
        monkeypatch.setitem(CONVERTERS, op, counted(op, convert))
    for graph in [*graphs, harness.captured("views")]:
        dry_run(specialize(graph, None, torch.device("cpu")), DynamicOnnxRuntime().builder())
    assert sorted(map(str, unused)) == []
