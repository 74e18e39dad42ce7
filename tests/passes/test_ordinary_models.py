"""Ordinary models, from capture to each engine. The float model is the oracle."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qfx
from qfx.testing import assert_engine_agrees
from tests.models import Function, sqnr, with_statistics
from tests.ordinary import ENGINES, IMAGE, TOKENS, check, conv, data, pooled
from tests.testing.engines import NO_KERNEL, TARGETS

pytestmark = [pytest.mark.usefixtures("no_gradients"), pytest.mark.filterwarnings(NO_KERNEL)]


def integers(x, layer, table):
    ids = (x > 0).long().sum(-1) * 100 + 3
    flags = (x > 0) * (x < 1) + (x < -1)
    return layer(table(ids // 100)), ids + ids, flags, torch.cat([ids, ids * 7], 1)


def through_views(x, first, second):
    y = first(x)
    y[:, :2].mul_(3)
    y.view(len(y), -1).add_(1)
    y.transpose(1, 2)[:, 0].relu_()
    return second(y), y


def keywords(x, weight, bias):
    y = F.conv2d(input=x, bias=bias, weight=weight, padding=1)
    return torch.cat(tensors=[torch.add(input=y, other=x), torch.mul(other=y, input=x)], dim=1)


def returns(x, layer):
    y = layer(x)
    return {"same": [y, y], "input": x, "more": {"view": y.flatten(1)}}


MODELS = {
    "integers": lambda: (Function(integers, nn.Linear(4, 4), nn.Embedding(9, 4)), TOKENS),
    "alpha": lambda: (
        Function(lambda x, a, b: b(torch.add(x, a(x), alpha=-3)), conv(), conv()),
        IMAGE,
    ),
    "keywords": lambda: (Function(keywords, torch.randn(4, 4, 3, 3) / 6, torch.randn(4)), IMAGE),
    "in place through views": lambda: (Function(through_views, conv(), conv()), IMAGE),
    "cat with itself": lambda: (
        Function(lambda x, a, b: b(torch.cat([y := a(x), y], 1)), conv(), nn.Conv2d(8, 4, 1)),
        IMAGE,
    ),
    "by a parameter": lambda: (Function(lambda x, w: x @ w, torch.randn(8, 5)), TOKENS),
    "by a parameter on the left": lambda: (Function(lambda x, w: w @ x, torch.randn(5, 6)), TOKENS),
    "by a stack of parameters": lambda: (Function(lambda x, w: x @ w, torch.randn(4, 8, 5)), IMAGE),
    "relu under a symmetric range": lambda: (nn.Sequential(conv(), nn.ReLU(), conv()), IMAGE),
    "same": lambda: (nn.Conv2d(4, 4, (2, 4), padding="same", dilation=(3, 1)), IMAGE),
    "reflect": lambda: (nn.Sequential(conv(), conv(padding_mode="reflect")), IMAGE),
    "circular": lambda: (nn.Sequential(conv(), conv(padding_mode="circular")), IMAGE),
    "max pool, ceil": lambda: (pooled(nn.MaxPool2d(3, 2, 1, ceil_mode=True)), IMAGE),
    "avg pool, ceil": lambda: (pooled(nn.AvgPool2d(3, 2, 1, ceil_mode=True)), IMAGE),
    "uneven adaptive avg": lambda: (pooled(nn.AdaptiveAvgPool2d((3, 5))), IMAGE),
    "uneven adaptive max": lambda: (pooled(nn.AdaptiveMaxPool2d((3, 5))), IMAGE),
    "dicts, repeats and the input": lambda: (Function(returns, conv()), IMAGE),
    "lstm": lambda: (nn.LSTM(8, 8, batch_first=True), (3, 8)),
    "transformer": lambda: (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), TOKENS),
}


@pytest.mark.parametrize("target", [*TARGETS, "qnnpack"])
@pytest.mark.parametrize("name", MODELS)
def test_model_comes_out_right_with_its_layers_in_int8(name, target):
    model, shape = MODELS[name]()
    # "qnnpack" rounds after every op, and keeps FX's ranges even where they are poor.
    graph = check(model.eval(), data(shape), target, least=18 if target == "qnnpack" else 25)
    assert {layer.op for layer in qfx.inspect(graph).in_float} <= {"scaled_dot_product_attention"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_model_keeps_its_dtype(dtype):
    layers = conv(), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(256, 8), nn.LayerNorm(8)
    model = with_statistics(nn.Sequential(*layers)).to(dtype)
    check(model, [x.to(dtype) for x in data(IMAGE)])


@pytest.mark.parametrize("source", [list, iter])
def test_batches_of_unequal_shape_give_a_model_for_other_shapes_too(source):
    model = nn.Sequential(conv(), nn.MaxPool2d(2), conv(), nn.AdaptiveAvgPool2d(1)).eval()
    shapes = [(4, 4, 8, 8), (1, 4, 12, 8), (3, 4, 6, 10)]
    graph = qfx.quantize(model, source([torch.randn(shape) for shape in shapes]))
    unseen = [torch.randn(n % 3 + 1, 4, n, 21 - n) for n in range(7, 14)]
    assert min(sqnr(model(x), graph(x)) for x in unseen) > 25
    for engine in ENGINES:
        assert_engine_agrees(graph, unseen, engine=engine, strict=True)


def test_channels_last_changes_nothing():
    layers = conv(), nn.ReLU(), nn.Flatten(), nn.Linear(256, 8)
    model, batches = nn.Sequential(*layers).eval(), data(IMAGE)
    strided = [x.contiguous(memory_format=torch.channels_last) for x in batches]
    graph = check(model.to(memory_format=torch.channels_last), strided)
    for engine in ENGINES:
        lowered = qfx.lower(graph, engine=engine)
        assert torch.equal(lowered(strided[0]), lowered(batches[0]))


def test_an_lstm_takes_sequences_of_varying_length_and_says_that_it_stays_in_float():
    lstm = nn.LSTM(8, 8, batch_first=True)
    model = Function(lambda x, lstm, head: head(lstm(x)[0]), lstm, nn.Linear(8, 4)).eval()
    graph = qfx.quantize(model, [torch.randn(4, length, 8) for length in (5, 9, 7)])
    assert [layer.op for layer in qfx.inspect(graph).in_float] == ["lstm"]
    with pytest.warns(qfx.Warning, match="lstm"):
        lowered = qfx.lower(graph)
    x = torch.randn(3, 6, 8)
    assert min(sqnr(model(x), graph(x)), sqnr(model(x), lowered(x))) > 25
