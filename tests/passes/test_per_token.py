"""A scale for each token."""

import dataclasses

import pytest
import torch
from torch import nn

import qfx
from tests.models import Function, sqnr
from tests.testing.engines import TARGETS, engines_for

pytestmark = pytest.mark.usefixtures("no_gradients")


def per_token(name):
    target = qfx.get_target(name)
    spec = qfx.Spec(dtype=target.activation.dtype, per_token=True)
    return dataclasses.replace(target, activation=spec)


def uneven(*shape):
    """Rows from a thousandth to a thousand, and one of zeros."""
    sizes = 10 ** torch.linspace(-3, 3, shape[0] * shape[1]).view(*shape[:2], 1)
    return (torch.randn(shape) * sizes).index_fill(1, torch.tensor(1), 0)


def by_row(expected, actual):
    rows = zip(expected.flatten(0, 1), actual.flatten(0, 1), strict=True)
    return min(sqnr(a, b) for a, b in rows if a.any())


@pytest.mark.parametrize("name", TARGETS)
def test_every_row_is_accurate_on_int8_kernels_with_no_calibration(name):
    model, x = nn.Linear(64, 32, bias=False), uneven(3, 5, 64)
    graph = qfx.quantize(model, torch.zeros(2, 5, 64), target=per_token(name))
    for engine in engines_for(name):
        fast = qfx.lower(graph, engine=engine, strict=True)
        assert by_row(model(x), fast(x)) > 30 and not fast(x)[:, 1].any()
        assert qfx.inspect(fast).executed_int8_share in (1, None)


@pytest.mark.parametrize("target, least", [(per_token("gpu"), 30), ("gpu-fp8-dynamic", 20)])
def test_the_triton_engine_multiplies_them_in_8_bits(target, least):
    model, x = nn.Linear(64, 32, bias=False), uneven(3, 5, 64)
    fast = qfx.lower(qfx.quantize(model, torch.zeros(2, 5, 64), target=target), strict=True)
    assert by_row(model(x), fast(x)) > least
    report = qfx.inspect(fast)
    assert report.executed_int8_share + report.executed_float8_share == 1


def test_fp8_rounds_each_row_as_a_plain_cast_does(tmp_path):
    model, x = nn.Linear(64, 32), uneven(3, 5, 64).clamp(-9, 9) + 1e-3
    qfx.save(qfx.quantize(model, x, target="gpu-fp8-dynamic"), path := tmp_path / "m.qfx")

    def rounded(rows):
        scale = rows.abs().amax(-1, True) / 448
        return (rows / scale).to(torch.float8_e4m3fn).float() * scale

    assert sqnr(rounded(x) @ rounded(model.weight).T + model.bias, qfx.load(path)(x)) > 60


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv1d(5, 8, 3, padding=1),
        nn.ConvTranspose1d(5, 8, 2),
        Function(torch.matmul, torch.randn(64, 8)),
    ],
)
def test_a_conv_gets_a_scale_for_each_sample_and_keeps_its_bias(layer):
    x = torch.randn(3, 5, 64) * torch.tensor([0.01, 1, 100]).view(3, 1, 1)
    graph = qfx.quantize(layer, x, target=per_token("cpu"))
    assert qfx.inspect(graph).int8_share == 1 and min(map(sqnr, layer(x), graph(x))) > 30


def test_other_ops_and_other_formats_are_refused():
    with pytest.raises(qfx.Error, match="has 8 bits"):
        qfx.Spec(dtype=torch.int16, per_token=True)
    graph = qfx.capture(Function(torch.add, torch.ones(4)), x := torch.randn(2, 4))
    [add] = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor)
    qfx.annotate(add, inputs={0: qfx.Spec(per_token=True)})
    with pytest.raises(qfx.Error, match="cannot take a scale for each token"):
        qfx.quantize(graph, x, effort=0)
