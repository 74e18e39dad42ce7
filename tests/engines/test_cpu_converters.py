import pytest

import qfx
from qfx.converters.table import CONVERTERS
from tests.converters import harness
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


def test_the_cases_use_every_converter():
    graphs = [qfx.lower(harness.captured(name)).graph for name in harness.CASES]
    graphs += [harness.quantized("linear", target) for target in ("cpu", "cpu-dynamic")]
    used = {CONVERTERS.get(node.target) for graph in graphs for node in graph.graph.nodes}
    assert [op for op, converter in CONVERTERS.items() if converter not in used] == []
