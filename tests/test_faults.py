"""Ordinary models on which quantizers go wrong in silence. The float model is the oracle."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

import qfx
from qfx import passes as P
from qfx.ir import qdq
from qfx.ir.tree import tensors_in
from qfx.testing import assert_engine_agrees, assert_keeps_function, assert_same_outputs
from tests.models import Function, count, sqnr, with_statistics
from tests.testing.engines import NO_KERNEL, TARGETS, UNREACHED, DynamicOpenVINO, engines_for

aten = torch.ops.aten
IMAGE, TOKENS, ROW = (4, 8, 8), (6, 8), (8,)
ENGINES = ("openvino", "onnxruntime")
pytestmark = [pytest.mark.usefixtures("no_gradients"), pytest.mark.filterwarnings(NO_KERNEL)]


def conv(**options):
    return nn.Conv2d(4, 4, 3, **{"padding": 1, **options})


def data(shape, scale=1.0):
    return [torch.randn(8, *shape) * scale for _ in range(2)]


def check(model, batches, target="cpu", least=25, **options):
    """Each output is close to the float model's, in the graph and wholly on its engines."""
    graph = qfx.quantize(model, batches, target=target, **options)
    expected = tensors_in(model(batches[0].clone()))
    for runner in (graph, *(qfx.lower(graph, engine=e, strict=True) for e in engines_for(target))):
        for a, b in zip(expected, tensors_in(runner(batches[0].clone())), strict=True):
            assert a.dtype == b.dtype
            assert torch.equal(a, b) or (a.is_floating_point() and sqnr(a, b) > least)
    return graph


def tied():
    first, second = conv(), conv()
    second.weight = first.weight
    return nn.Sequential(first, nn.BatchNorm2d(4), second, nn.BatchNorm2d(4))


def then_norm(layer, channels=4, **options):
    return nn.Sequential(layer, nn.BatchNorm2d(channels, **options))


# The model, the shape of a sample, and how many batch norms must be left.
FOLDING = {
    "conv called twice": lambda: (
        Function(lambda x, c, a, b: b(c(a(c(x)))), conv(), nn.BatchNorm2d(4), nn.BatchNorm2d(4)),
        IMAGE,
        0,
    ),
    "conv called once more without its norm": lambda: (
        Function(lambda x, c, n: n(c(x)) + c(x), conv(), nn.BatchNorm2d(4)),
        IMAGE,
        0,
    ),
    "tied weights": lambda: (tied(), IMAGE, 0),
    "second user": lambda: (
        Function(lambda x, c, n: n(y := c(x)) + y, conv(), nn.BatchNorm2d(4)),
        IMAGE,
        1,
    ),
    "grouped transposed": lambda: (then_norm(nn.ConvTranspose2d(4, 6, 3, groups=2), 6), IMAGE, 0),
    "large eps": lambda: (then_norm(conv(), eps=0.5), IMAGE, 0),
    "no affine": lambda: (then_norm(conv(bias=False), affine=False), IMAGE, 0),
    "no running statistics": lambda: (then_norm(conv(), track_running_stats=False), IMAGE, 1),
    "linear": lambda: (nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6)), ROW, 0),
    "linear, other axis": lambda: (nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6)), TOKENS, 1),
    "weight norm": lambda: (then_norm(parametrizations.weight_norm(conv())), IMAGE, 0),
    "weight norm by hook": lambda: (then_norm(nn.utils.weight_norm(conv())), IMAGE, 0),
    "spectral norm": lambda: (then_norm(parametrizations.spectral_norm(conv())), IMAGE, 0),
}


@pytest.mark.parametrize("name", FOLDING)
def test_batch_norm_is_folded_just_where_that_keeps_the_function(name):
    model, shape, left = FOLDING[name]()
    model, batches = with_statistics(model), data(shape)
    graph = qfx.capture(model, batches[0])
    assert_same_outputs(model, graph, batches, tolerance=1e-5)
    assert_keeps_function(qfx.Pipeline([P.Canonicalize(), P.FoldBatchNorm()]), graph, batches)
    quantized = check(model, batches)
    assert count(quantized, aten.batch_norm.default) == left
    assert count(quantized, qdq.Q_PER_CHANNEL) == 0  # Every weight is stored as integers.


class Drifting(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = conv(), nn.BatchNorm2d(4)

    def forward(self, x):
        self.norm.running_mean += 0.5
        return self.norm(self.conv(x))


@pytest.mark.parametrize("engine", [None, *ENGINES])
def test_a_buffer_that_the_model_mutates_keeps_changing_from_where_it_was(engine):
    model, batches = Drifting().eval(), data(IMAGE)
    quantized = qfx.quantize(model, batches)
    assert not model.norm.running_mean.any()
    if engine:
        with pytest.warns(qfx.Warning, match="PyTorch, not"):
            quantized = qfx.lower(quantized, engine=engine)
    for _ in range(3):
        assert sqnr(model(batches[0]), quantized(batches[0])) > 35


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


def pooled(pool):
    return nn.Sequential(conv(), pool, nn.Conv2d(4, 4, 1))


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


def boxes_and_scores(x, boxes, scores, head, _):
    large, small = boxes(x) * 640, scores(x).sigmoid()
    both = torch.cat([large, small], 1)
    return both[:, 4:], head(both)


def skip_beside_large(x, large, small, head, other):
    y = small(x)
    return other(y), head(torch.cat([large(x), F.max_pool2d(y, 1)], 1))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("forward", [boxes_and_scores, skip_beside_large])
def test_a_cat_of_very_different_ranges_spares_the_small_part(forward, target):
    large = conv()
    large.weight *= 1000
    check(Function(forward, large, conv(), nn.Conv2d(8, 4, 1), conv()), data(IMAGE), target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("fill", [-math.inf, torch.finfo().min, -1e4])
@pytest.mark.parametrize("how", ["add", "fill", "fused"])
def test_an_attention_mask_is_never_quantized(how, fill, target):
    def attend(x, project):
        q, k, v = project(x).chunk(3, -1)
        hidden = (x[:, None, :, 0] > 0.5) & ~torch.eye(6, dtype=torch.bool)
        mask = torch.zeros_like(hidden, dtype=x.dtype).masked_fill(hidden, fill)
        if how == "fused":
            return F.scaled_dot_product_attention(q, k, v, mask)
        scores = q @ k.mT * 0.35
        scores = scores + mask if how == "add" else scores.masked_fill(hidden, fill)
        return scores.softmax(-1) @ v

    graph = check(Function(attend, nn.Linear(8, 24)), data(TOKENS), target)
    # The GPU engines have one float kernel for all of attention.
    products = {"scaled_dot_product_attention", "matmul"}
    in_float = {layer.op for layer in qfx.inspect(graph).in_float}
    assert in_float <= products and bool(in_float) == (qfx.get_target(target).attention != "open")


@pytest.mark.parametrize("effort", [0, 1, 2])
def test_one_layer_at_two_ranges_is_accurate_at_both(effort):
    model = Function(lambda x, layer: (layer(x * 1000), layer(x / 1000)), conv(bias=False))
    check(model, data(IMAGE), effort=effort)


@pytest.mark.filterwarnings(UNREACHED)
@pytest.mark.parametrize("effort", [0, 1, 2])
def test_zero_channels_and_dead_branches_give_finite_and_right_results(effort):
    first, dead, after_dead, last = conv(), conv(), conv(), conv()
    first.weight[1], first.bias[1], dead.bias[:] = 0, 0, -100
    last.weight[2] = 0
    model = Function(
        lambda x, a, b, c, d: (y := c(b(x).relu()), d(a(x) + y)), first, dead, after_dead, last
    )
    check(model, data(IMAGE), effort=effort)


@pytest.mark.filterwarnings(UNREACHED)  # The second layer sees nothing but that bias.
@pytest.mark.parametrize("target", [*TARGETS, "qnnpack"])
@pytest.mark.parametrize("make", [conv, lambda: nn.Linear(8, 8)])
def test_a_bias_that_would_overflow_int32_survives(make, target):
    first = make()
    first.weight *= 1e-4
    first.bias[:] = torch.linspace(-500, 500, len(first.bias))
    model = nn.Sequential(first, nn.ReLU(), make())
    check(model, data(IMAGE if make is conv else ROW, 1e-3), target)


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


def with_bias(layer, bias):
    layer.bias.fill_(bias)
    return layer


def write_to_a_slice(x, first, *readers):
    y = first(x)
    y[:, 0] += 1
    return [layer(y) for layer in readers]


FUSED_WRONGLY = {
    "global max pool": lambda: (pooled(nn.AdaptiveMaxPool2d(1)), IMAGE),
    "average pool that counts its padding": lambda: (pooled(nn.AvgPool2d(3, 1, 1)), IMAGE),
    "padded, grouped 3-D conv": lambda: (nn.Conv3d(6, 6, 3, padding=1, groups=3), (6, 4, 4, 4)),
    "linear of one feature": lambda: (nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 2)), (1,)),
    "stride after a padded pointwise conv": lambda: (
        nn.Sequential(nn.Conv2d(4, 4, 1, padding=1), nn.Conv2d(4, 4, 1, stride=2)),
        IMAGE,
    ),
    "mean over tokens": lambda: (
        Function(
            lambda x, a, b: (b((y := a(x)).mean(1)), y.sum(1)), nn.Linear(8, 8), nn.Linear(8, 8)
        ),
        TOKENS,
    ),
    "1-D average pool": lambda: (
        Function(lambda x, a: F.avg_pool1d(a(y := x @ x.mT) + a(y), 2), nn.Linear(6, 6)),
        TOKENS,
    ),
    "gather after a cat": lambda: (
        Function(lambda x, a: a(F.adaptive_max_pool2d(torch.cat([x, x * 2], 3), (3, 3))), conv()),
        IMAGE,
    ),
    "reduction after a new axis": lambda: (
        Function(
            lambda x, a: a(F.adaptive_avg_pool3d(x[..., None], (1, 3, 1)).sum(3)), nn.Linear(1, 4)
        ),
        IMAGE,
    ),
    "maximum after a new axis": lambda: (
        Function(lambda x, a: a(F.adaptive_max_pool3d(x[..., None], (1, 2, 2))), nn.Linear(2, 4)),
        IMAGE,
    ),
    "mean over time after a conv without a bias": lambda: (
        Function(lambda x, a: a(x).relu().mean(2, True), nn.Conv1d(4, 4, 1, bias=False)),
        (4, 6),
    ),
    "maximum over time after a conv without a bias": lambda: (
        Function(lambda x, a: a(x).amax(2, True), nn.Conv1d(4, 4, 1, bias=False)),
        (4, 6),
    ),
    "a factor for each channel after a mean over time": lambda: (
        Function(
            lambda x, p, a: a(x) * (x.mean(2, True) * p), torch.rand(4, 1), nn.Conv1d(4, 4, 1)
        ),
        (4, 9),
    ),
    "mean over time after a batch norm": lambda: (
        Function(
            lambda x, n, a: (a(y := n(x.tanh())), y.mean(2, True)),
            with_statistics(nn.BatchNorm1d(5)),
            nn.Conv1d(5, 5, 1),
        ),
        (5, 6),
    ),
    "padded average pool after a shift": lambda: (
        Function(
            lambda x, a, p: F.avg_pool2d(a(x) * p + p, 3, 1, 1),
            nn.Linear(8, 8),
            torch.rand(4, 1, 1),
        ),
        IMAGE,
    ),
    "average pool of less than a vector": lambda: (
        Function(
            lambda x, a, b: b(F.avg_pool2d(a(x), 3, 2)), nn.Conv2d(4, 3, 1), nn.Conv2d(3, 3, 1)
        ),
        (4, 3, 4),
    ),
    "padded 3-D conv with two results for each channel": lambda: (
        nn.Conv3d(3, 6, 2, stride=2, padding=1, groups=3),
        (3, 5, 5, 3),
    ),
    "a ReLU on one channel that is never active": lambda: (
        nn.Sequential(with_bias(nn.Conv2d(4, 1, 1), -9), nn.ReLU(), nn.Conv2d(1, 4, 1)),
        IMAGE,
    ),
    "padding after a depthwise conv": lambda: (
        Function(lambda x, a: F.pad(a(x), (1, 2)), nn.Conv2d(6, 6, 1, groups=6, bias=False)),
        (6, 5, 1),
    ),
    "transposed conv that runs in float": lambda: (
        nn.Sequential(nn.ConvTranspose2d(4, 3, 1, stride=2), nn.Conv2d(3, 4, 1)),
        IMAGE,
    ),
    "a second grid after a cat": lambda: (
        Function(
            lambda x, a, b, c: c(torch.cat([a(x), b(x)], 1) * 2), conv(), conv(), nn.Conv2d(8, 4, 1)
        ),
        IMAGE,
    ),
    "a matrix of one weight after a cat": lambda: (
        Function(lambda x, a, b: b(a(torch.cat([x, x], 1))), nn.Linear(1, 1), nn.Conv1d(10, 4, 1)),
        (5, 1),
    ),
    "a write to a slice": lambda: (
        Function(write_to_a_slice, nn.Linear(8, 8), nn.Linear(8, 4)),
        TOKENS,
    ),
    "a write to a channel that two layers read": lambda: (
        Function(write_to_a_slice, conv(), conv(groups=2), nn.Linear(8, 1)),
        IMAGE,
    ),
    "a factor for each column of a Gram matrix": lambda: (
        Function(
            lambda x, a, p, b: b((y := a(x)) @ y.mT * p),
            nn.Linear(8, 8),
            torch.rand(6) + 0.5,
            nn.Linear(6, 4),
        ),
        TOKENS,
    ),
    "a chain of linear layers without biases": lambda: (
        nn.Sequential(nn.Linear(5, 5, bias=False), nn.Linear(5, 5, bias=False)),
        (5,),
    ),
    "a transposed conv that two ops read": lambda: (
        Function(
            lambda x, a: (y := a(x.relu())).tanh() @ y.mT, nn.ConvTranspose2d(4, 2, 1, bias=False)
        ),
        IMAGE,
    ),
    "a new last axis after a linear layer without a bias": lambda: (
        Function(lambda x, a: a(x)[..., None], nn.Linear(8, 5, bias=False)),
        TOKENS,
    ),
    "the square of a conv without a bias": lambda: (
        Function(lambda x, a: (y := a(x)) * y, conv(bias=False)),
        IMAGE,
    ),
    "pools after a product with as many columns as rows": lambda: (
        Function(
            lambda x, a, b: (F.avg_pool1d(a(x), 3, count_include_pad=False), F.max_pool1d(b(x), 3)),
            *(nn.Linear(5, 3, bias=False) for _ in "ab"),
        ),
        (3, 5),
    ),
    "attention": lambda: (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (24, 8)),
    "a conv without a bias that two ops read": lambda: (
        Function(
            lambda x, a, b: (b((y := a(x)).transpose(1, -1)), torch.cat([x, y], 3)),
            conv(bias=False),
            nn.Conv2d(8, 2, 1),
        ),
        IMAGE,
    ),
    "two results for each channel of a small image": lambda: (
        nn.Sequential(nn.ReLU(), nn.Conv2d(2, 4, 3, groups=2)),
        (2, 3, 3),
    ),
    "four results for each channel of a sequence": lambda: (
        nn.Conv1d(2, 8, 3, groups=2),
        (2, 3),
    ),
    "padded pointwise conv with a stride": lambda: (
        nn.Sequential(nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1, stride=2, padding=1)),
        IMAGE,
    ),
}


@pytest.mark.filterwarnings(UNREACHED)
@pytest.mark.parametrize("everywhere", [False, True])
@pytest.mark.parametrize("name", FUSED_WRONGLY)
def test_what_openvino_fuses_wrongly_is_kept_from_it(name, everywhere):
    model, shape = FUSED_WRONGLY[name]()
    target = dataclasses.replace(qfx.get_target("cpu"), quantize_outputs=everywhere)
    batches = [torch.randn(2, *shape), *data(shape)]
    # Bias correction would give each layer a bias.
    graph = check(model.eval(), batches, target, effort=0)
    assert_engine_agrees(graph, batches[:2], engine=DynamicOpenVINO(threads=1 + everywhere))
    assert_engine_agrees(qfx.capture(model, batches[0]), batches[:1], engine="openvino")


def test_a_shift_for_each_row_after_a_linear_layer_holds_at_every_batch_size():
    model = Function(lambda x, a, p: a(x) - p, nn.Linear(3, 6), torch.rand(3, 1, 1, 1) + 0.5)
    batches = [torch.rand(size, 3, 5, 4, 3) for size in (1, 4, 7, 8)]
    lowered = qfx.lower(graph := qfx.quantize(model, batches), engine=DynamicOpenVINO(verify=False))
    assert min(sqnr(graph(x), lowered(x)) for x in batches) > 60


def test_a_16_bit_q_saturates_on_openvino():
    target = dataclasses.replace(qfx.get_target("cpu"), activation=qfx.Spec(dtype=torch.uint16))
    graph, x = (
        qfx.quantize(nn.Sequential(conv(), conv()), data(IMAGE), target=target),
        data(IMAGE, 9)[0],
    )
    assert sqnr(graph(x), qfx.lower(graph, verify=False)(x)) > 70


@pytest.mark.parametrize("options", [{"stride": 2}, {"padding": 1, "bias": False}])
def test_a_depthwise_conv_of_one_element_holds_at_every_batch_size(options):
    model = nn.Sequential(nn.Conv2d(3, 3, 2), nn.Conv2d(3, 6, 1, groups=3, **options))
    batches = [torch.randn(size, 3, 7, 4) for size in (3, 1, 4, 5, 6)]
    graph = qfx.quantize(model, batches, effort=0)
    assert_engine_agrees(graph, batches, engine=DynamicOpenVINO(threads=2))


def test_a_clamp_between_two_grids_keeps_its_exact_bounds():
    model = nn.Sequential(nn.Linear(6, 6), nn.Hardtanh(), nn.Linear(6, 6))
    forward = Function(lambda x, m: (m[2](m[1](y := m[0](x))), y), model)
    target = dataclasses.replace(qfx.get_target("cpu"), quantize_outputs=True)
    graph = qfx.quantize(forward, batches := data((6,), 30), target=target)
    assert_engine_agrees(graph, batches[:1], engine="openvino")


def test_a_chain_of_linear_layers_keeps_every_bias_on_any_cpu():
    """Without VNNI OpenVINO runs these weights in float, and would fuse the first two layers."""
    model, batches = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3))), data((16,))
    graph = qfx.quantize(model, batches, target="cpu-vnni")
    assert_engine_agrees(graph, batches[:1], engine="openvino")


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
