import dataclasses
import logging
import threading
import time

import pytest
import torch
from torch import nn

import qfx
from qfx.engines.onnx.onnxruntime import OnnxRuntime
from qfx.engines.onnx.openvino import OpenVINO
from tests.models import sqnr

X = torch.randn(4, 9, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def graph():
    layers = nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64), nn.LayerNorm(64), nn.Linear(64, 16)
    return qfx.quantize(nn.Sequential(*layers), X, effort=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hindered(OpenVINO):
    """The real engine, with a form that is sure to win, and which may be `wrong` on real data."""

    slow: bool = True
    wrong: bool = False

    def forms(self, part, exact):
        return {"quick": {"slow": False}}

    def compile(self, part):
        program = super().compile(part)

        def run(inputs, outputs):
            program(inputs, outputs)
            time.sleep(0.02 * self.slow)
            if self.wrong and not self.slow and inputs[0].any():
                outputs[0].neg_()

        return run


def chosen(fast):
    [part] = fast.plan.parts
    return part.program.engine


def timed(caplog):
    return [x.getMessage() for x in caplog.records if x.getMessage().startswith("Timing")]


@pytest.fixture(autouse=True)
def progress(caplog):
    caplog.set_level(logging.INFO, "qfx.progress")


def test_each_exact_form_agrees_with_the_graph_in_int8(graph):
    forms = OpenVINO().forms(graph, exact=True)
    assert forms
    for form in ({}, *forms.values()):
        fast = qfx.lower(graph, strict=True, **form)
        assert sqnr(graph(X), fast(X)) > 40
        assert qfx.inspect(fast).executed_int8_share == 1


def test_the_other_engine_is_timed_unless_one_is_named(graph, caplog):
    assert sqnr(graph(X), qfx.lower(graph, tune=True, strict=True)(X)) > 30
    assert sum("OnnxRuntime" in name for name in timed(caplog)) == 1
    caplog.clear()
    (fast := qfx.lower(graph, engine="openvino", tune=True))(X)
    assert timed(caplog) and not any("OnnxRuntime" in name for name in timed(caplog))
    assert chosen(fast).name == "openvino"


def test_the_faster_form_or_engine_is_kept(graph):
    (fast := qfx.lower(graph, engine=Hindered(tune=True)))(X)
    assert not chosen(fast).slow
    only_slow = Hindered(tune=True, wrong=True, rivals=[OnnxRuntime()])
    (fast := qfx.lower(graph, engine=only_slow, strict=True))(X)
    assert chosen(fast).name == "onnxruntime"
    assert qfx.inspect(fast).executed_int8_share == 1


@pytest.mark.parametrize("warm_up", [False, True])
def test_a_faster_form_that_is_wrong_is_not_kept(graph, warm_up):
    fast = qfx.lower(graph, engine=Hindered(tune=True, wrong=True), strict=True)
    if warm_up:
        fast(torch.zeros_like(X))
        assert not chosen(fast).slow
    assert sqnr(graph(X), fast(X)) > 40
    assert chosen(fast).slow


def test_the_choice_is_remembered_for_each_shape(graph, tmp_path, caplog):
    def lowered(x):
        caplog.clear()
        (fast := qfx.lower(graph, engine=Hindered(tune=True, cache_dir=tmp_path)))(x)
        return fast

    lowered(X)
    assert timed(caplog) == ["Timing quick"]
    assert len(list(tmp_path.iterdir())) == 2  # The choice, and only the program that was chosen.
    assert not chosen(lowered(X)).slow and not timed(caplog)
    lowered(X[:2])
    assert timed(caplog)


@pytest.mark.parametrize("options", [{"tune": "yes"}, {"rivals": "onnxruntime"}, {"rivals": 1}])
def test_a_wrong_option_is_named(graph, options):
    with pytest.raises(qfx.Error, match=next(iter(options))):
        qfx.lower(graph, **options)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_calls_that_overlap_get_streams_and_the_same_results(graph, two_threads):
    together, streams = threading.Barrier(4), []

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Meeting(OpenVINO):
        def compile(self, part):
            program = super().compile(part)

            def run(inputs, outputs):
                if threading.current_thread().name == "caller":
                    together.wait(60)
                streams.append(int(str(program.compiled.get_property("NUM_STREAMS"))))
                program(inputs, outputs)

            return run

    fast, inputs = qfx.lower(graph, engine=Meeting(), strict=True), [X + i / 8 for i in range(4)]
    expected, results = [fast(x) for x in inputs], [None] * 4

    def call(i):
        for _ in range(2):
            results[i] = fast(inputs[i])

    def all_at_once():
        callers = [threading.Thread(target=call, args=[i], name="caller") for i in range(4)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, callers))

    for _ in range(6):
        all_at_once()
    fast.wait()
    streams.clear()
    all_at_once()
    assert 2 in streams
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    fast(X)
    assert streams[-1] == 1
