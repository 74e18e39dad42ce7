"""Layers in autocast and grad-mode blocks are layers like any other."""

import onnxruntime
import pytest
import torch
from torch import nn

import qfx
from qfx.ir.calls.tree import tensors_in
from tests.models import Function, sqnr


def disabled(x, a, b):
    with torch.autocast("cpu", enabled=False):
        x = a(x).relu()
    return b(x)


def enabled(x, a, b):
    with torch.autocast("cpu"):
        return b(a(x).relu())


def nested(x, a, b):
    with torch.autocast("cpu", torch.float16):
        y = a(x)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            z = b(y.float())
        y[:, 0] += 1
        return z + y


@torch.autocast("cpu")
@torch.no_grad()
def decorated(x, a, b):
    return b(torch.cat([a(x), x], 1).softmax(-1) * 8)


def grad_modes(x, a, b):
    with torch.enable_grad():
        x = a(x)
        with torch.set_grad_enabled(False), torch.autocast("cpu"):
            x = x + 1
    with torch.inference_mode():
        return b(x)


def batches():
    return [torch.randn(4, 3, 16) for _ in range(8)]


@pytest.mark.parametrize("body", [disabled, enabled, nested, decorated, grad_modes])
@torch.no_grad()
def test_layers_in_a_block_are_quantized_saved_lowered_and_exported(body, tmp_path):
    model, data = Function(body, nn.Linear(16, 16), nn.Linear(16, 16)), batches()
    x = data[0][:3]
    expected = model(x)
    torch.testing.assert_close(qfx.capture(model, data[0])(x), expected, rtol=0, atol=0)
    quantized = qfx.quantize(model, data)
    layers = qfx.inspect(quantized).layers
    assert [(k.name, k.precision) for k in layers] == [("part0", "int8"), ("part1", "int8")]
    qfx.save(quantized, tmp_path / "a.qfx")
    loaded = qfx.load(tmp_path / "a.qfx")
    engines = [qfx.lower(loaded, engine=e, strict=True) for e in ("openvino", "onnxruntime")]
    for module in (quantized, loaded, *engines):
        assert module(x).dtype == expected.dtype
        assert sqnr(expected, module(x)) > 28
    qfx.export(quantized, tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    [result] = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert sqnr(expected, torch.from_numpy(result)) > 28


def attend(x, layer):
    return layer(x, x, x)[0]


@pytest.mark.parametrize(
    ("body", "layer"),
    [
        (lambda x, f: f(x), nn.Sequential(nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.LayerNorm(14))),
        (lambda x, f: torch.einsum("bij,bkj->bik", f(x), x), nn.Linear(16, 16)),
        (lambda x, f: f(x).prod(-1) + nn.functional.mse_loss(f(x), x), nn.Linear(16, 16)),
        (attend, nn.MultiheadAttention(16, 2, batch_first=True)),
        (lambda x, f: torch.cond(x.sum() > 0, f, lambda y: -f(y), (x,)), nn.Linear(16, 16)),
    ],
)
@torch.no_grad()
def test_each_op_gets_the_casts_that_autocast_gives_it(body, layer):
    model, x = Function(torch.autocast("cpu")(body), layer).eval(), batches()[0]
    torch.testing.assert_close(qfx.capture(model, x)(x), model(x))


@pytest.mark.parametrize(
    "layer",
    [
        nn.LSTM(16, 8, batch_first=True),
        nn.GRU(16, 8, batch_first=True),
        nn.TransformerEncoderLayer(16, 2, 16, batch_first=True),
    ],
)
@torch.no_grad()
def test_a_layer_with_a_fused_kernel_returns_the_dtype_that_the_model_does(layer):
    model = Function(
        torch.autocast("cpu")(lambda x, a, f: f(a(x))), nn.Linear(16, 16), layer
    ).eval()
    data = batches()
    results = [tensors_in(module(data[0])) for module in (model, qfx.quantize(model, data))]
    for expected, actual in zip(*results, strict=True):
        assert actual.dtype == expected.dtype
        assert sqnr(expected, actual) > 28


@torch.no_grad()
def test_the_callers_autocast_changes_neither_capture_nor_a_block_that_turns_it_off():
    model, x = Function(disabled, nn.Linear(16, 16), nn.Identity()), batches()[0]
    plain = nn.Linear(16, 4)
    with torch.autocast("cpu"):
        graphs = qfx.capture(model, x), qfx.capture(plain, x)
        assert torch.equal(graphs[0](x), model(x))
    assert torch.equal(graphs[1](x), plain(x))
    assert qfx.lower(graphs[1])(x).dtype == torch.float32


@torch.no_grad()
def test_quantizing_under_autocast_gives_the_same_graph():
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))
    data = batches()
    with torch.autocast("cpu"):
        under = qfx.quantize(model, data)
    assert torch.equal(under(data[0]), qfx.quantize(model, data)(data[0]))


@torch.no_grad()
def test_a_part_that_is_called_in_a_block_keeps_its_dtype():
    def body(x, a, b):
        return enabled(x if x.sum() > 0 else -x, a, b)

    model, data = Function(body, nn.Linear(16, 16), nn.Linear(16, 16)), batches()
    quantized = qfx.quantize(model, data, partial=True)
    assert list(quantized.parts) == ["part0", "part1"]
    for module in (quantized, qfx.lower(quantized)):
        assert module(data[0]).dtype == torch.bfloat16
        assert sqnr(model(data[0]), module(data[0])) > 28
