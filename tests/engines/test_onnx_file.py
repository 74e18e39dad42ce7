"""Exported ONNX files, loaded as a user would load them."""

import contextlib
import io
import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import openvino
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qfx
from qfx.engines.onnx import run_file
from qfx.engines.onnx.onnxruntime import OnnxRuntime
from qfx.engines.onnx.openvino.builder import OpenVinoBuilder
from tests.models import Function, sqnr


def attention():
    layer = nn.MultiheadAttention(32, 2, batch_first=True)
    return Function(lambda x, a: a(x, x, x, need_weights=False)[0], layer).eval()


def test_exported_attention_is_as_accurate_as_its_graph_on_both_engines(tmp_path):
    model, path, x = attention(), tmp_path / "model.onnx", torch.randn(3, 64, 32)
    q = qfx.quantize(model, torch.randn(16, 64, 32), target="cpu-avx2")
    qfx.export(q, path)
    session = onnxruntime.InferenceSession(path)
    compiled = openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    feed = {session.get_inputs()[0].name: x.numpy()}
    for result in (session.run(None, feed)[0], compiled(feed)[0]):
        assert sqnr(model(x), torch.from_numpy(result)) > sqnr(model(x), q(x)) - 1


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
@pytest.mark.parametrize("hides", [False, True])
def test_a_constant_mask_is_added_only_if_it_hides_something(hides, dtype, tmp_path):
    seen = torch.ones(5, 5).tril(0 if hides else 5)
    mask, x = seen.bool() if dtype == torch.bool else seen.log(), torch.randn(2, 2, 5, 8)
    model = Function(lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask), mask)
    qfx.export(qfx.capture(model, (x,)), path := tmp_path / "model.onnx")
    nodes = onnx.load(path).graph.node
    [scores] = (node.input[0] for node in nodes if node.op_type == "Softmax")
    [source] = (node.op_type for node in nodes if scores in node.output)
    assert (source == "MatMul") != hides


@pytest.mark.parametrize("op, problem", [("Tanh", r"is wrong, at -?\d"), ("NoSuchOp", "fails")])
def test_a_file_that_an_engine_gets_wrong_is_not_written(op, problem, tmp_path, monkeypatch):
    monkeypatch.setattr(OpenVinoBuilder, "unary", lambda self, _, x: self.node(op, x))
    q = qfx.quantize(nn.Sequential(nn.Linear(8, 8), nn.Sigmoid()), torch.randn(16, 8))
    (path := tmp_path / "model.onnx").write_text("an older file")
    with pytest.raises(qfx.Error, match=f"not written, because on openvino it {problem}"):
        qfx.export(q, path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "an older file"
    qfx.export(q, path, verify=False)


def test_a_file_with_tokens_a_mask_and_narrow_floats_is_checked_without_alarm(tmp_path):
    parts = nn.Embedding(50, 16), nn.Linear(16, 4)
    model = Function(lambda ids, mask, e, a: (a(e(ids)) * mask[..., None], ids + 1), *parts)
    batch = torch.randint(50, (8, 5)), torch.rand(8, 5) > 0.3
    qfx.export(qfx.quantize(model.bfloat16(), [batch]), path := tmp_path / "model.onnx")
    assert len(onnxruntime.InferenceSession(path).get_outputs()) == 2


@pytest.mark.parametrize("target", ["cpu", "cpu-w4"])
def test_a_model_past_the_limit_of_one_file_runs_and_is_exported(target, tmp_path, monkeypatch):
    monkeypatch.setattr("qfx.engines.onnx.builder._LARGEST_MODEL", 5000)
    model, x = nn.Sequential(nn.Linear(128, 96), nn.Linear(96, 128)), torch.randn(64, 128)
    q, path = qfx.quantize(model, x, target=target), tmp_path / "model.onnx"
    assert sqnr(q(x), qfx.lower(q, strict=True)(x)) > 45
    qfx.export(q, path, verify=True)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert path.stat().st_size < (tmp_path / "model.onnx.data").stat().st_size
    session = OnnxRuntime().load(str(path))
    session([x], [y := torch.empty(64, 128)])
    assert sqnr(q(x), y) > 45


def with_defaults(path, x, **environment):
    """Each engine's result, in a process of its own. OpenVINO's own bfloat16 would hide much."""
    np.savez(given := io.BytesIO(), x.numpy())
    for way in (("openvino", "float32"), ("onnxruntime", "default")):
        command, env = (
            [sys.executable, "-P", run_file.__file__, *way, path],
            os.environ | environment,
        )
        done = subprocess.run(
            command, input=given.getvalue(), capture_output=True, env=env, check=True
        )
        yield torch.from_numpy(np.load(io.BytesIO(done.stdout))["arr_0"])


@pytest.mark.parametrize("target", ["cpu", "cpu-vnni", "cpu-w8", "cpu-w4"])
def test_a_file_gives_the_graphs_results_with_default_settings_without_vnni_too(target, tmp_path):
    model, x, path = nn.Linear(256, 64), torch.rand(8, 256), tmp_path / "model.onnx"
    nn.init.uniform_(model.weight, 0.5, 1)
    graph = qfx.quantize(model, x, target=target, effort=0)
    slower = pytest.warns(qfx.Warning, match="saturate.*vnni=True")
    with slower if target == "cpu-vnni" else contextlib.nullcontext():
        qfx.export(graph, path)
    for environment in ({}, {"ONEDNN_MAX_CPU_ISA": "AVX2"}):
        assert min(sqnr(graph(x), y) for y in with_defaults(path, x, **environment)) > 80


def test_a_file_for_onnx_runtime_alone_has_its_kernel_for_4_bits(tmp_path):
    graph = qfx.quantize(nn.Linear(256, 64), x := torch.randn(8, 256), target="cpu-w4")
    qfx.export(graph, path := tmp_path / "model.onnx", engines=["onnxruntime"])
    assert "MatMulNBits" in {node.op_type for node in onnx.load(path).graph.node}
    session = onnxruntime.InferenceSession(path)
    [y] = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert sqnr(graph(x), torch.from_numpy(y)) > 80


def test_a_file_with_large_integers_is_not_written_for_openvino(tmp_path):
    model = Function(lambda x, table, f: f(table(x % 100)), nn.Embedding(100, 16), nn.Linear(16, 4))
    graph, path = qfx.quantize(model, torch.randint(2**40, (16, 4))), tmp_path / "model.onnx"
    with pytest.raises(qfx.Error, match="on openvino it is wrong"):
        qfx.export(graph, path)
    qfx.export(graph, path, engines=["onnxruntime"])
