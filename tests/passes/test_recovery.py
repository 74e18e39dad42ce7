import dataclasses
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qfx
from qfx import passes as P
from qfx.ir.edit import constant_of
from qfx.ir.numbers import qdq
from tests.models import Function, images, residual, sqnr

VNNI = qfx.get_target("cpu-vnni")
COARSE = dataclasses.replace(VNNI, weight=dataclasses.replace(VNNI.weight, bounds=(-7, 7)))


def run(model, data, *steps):
    graph = qfx.capture(model, data[0])
    return qfx.Pipeline([P.Canonicalize(), *steps])(graph).graph_module


def quantized(model, data, target, early=(), late=()):
    middle = [P.ShareObservers(), P.InsertObservers(), P.Calibrate(data)]
    return run(model, data, P.Annotate(target), *early, *middle, *late, P.InsertQDQ())


def correlated(*shape):
    """Inputs with a mean, whose channels and neighbouring places move together."""
    return 2 + torch.randn(shape[0], *[1] * (len(shape) - 1)) + 0.1 * torch.randn(shape)


LAYERS = {
    "linear": (lambda: nn.Linear(160, 8, bias=False), (5, 160)),
    "conv1d": (lambda: nn.Conv1d(8, 8, 3, stride=2, dilation=2), (8, 15)),
    "conv2d": (lambda: nn.Conv2d(8, 8, (3, 2), padding=(1, 0), groups=2), (8, 6, 7)),
    "conv3d": (lambda: nn.Conv3d(4, 8, 2, padding=1), (4, 3, 3, 3)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_bias_correction_removes_the_mean_error(name):
    layer, x = LAYERS[name][0](), correlated(32, *LAYERS[name][1])

    def mean_error(graph):
        error = (graph(x) - layer(x)).movedim(-1 if name == "linear" else 1, 0)
        return error.flatten(1).mean(1).abs().max()

    corrected = quantized(layer, [x], COARSE, late=[P.CorrectBias([x], samples=32)])
    assert mean_error(corrected) < mean_error(quantized(layer, [x], COARSE)) / 20


@pytest.mark.parametrize("name", LAYERS)
def test_compensated_rounding_beats_bias_correction_on_new_data(name):
    layer, shape = LAYERS[name][0](), LAYERS[name][1]
    data, new = [correlated(64, *shape) for _ in range(2)], correlated(64, *shape).clamp(0, 4)
    plain, compensated = (
        sqnr(layer(new), quantized(layer, data, COARSE, late=[step(data)])(new))
        for step in (P.CorrectBias, P.RoundWeights)
    )
    assert compensated > plain + 3


def test_rounding_to_a_depth_rounds_later_layers_plainly_and_corrects_no_bias_twice():
    model, data = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 4)), [correlated(64, 16)]
    both, rounded, corrected = (
        list(quantized(model, data, COARSE, late=steps).state_dict().items())
        for steps in (
            [P.RoundWeights(data, depth=1), P.CorrectBias(data)],
            [P.RoundWeights(data)],
            [P.CorrectBias(data)],
        )
    )
    for layer, expected in (("0", rounded), ("1.weight", corrected)):
        own = [{k: x for k, x in state if k.startswith(layer)} for state in (both, expected)]
        assert len(own[0]) > 1
        torch.testing.assert_close(*own, rtol=0, atol=0)


@pytest.mark.parametrize("target", ["cpu-avx2", "cpu-w4", "tensorrt-fp8"])
def test_a_large_weight_is_rounded_in_pieces_as_it_would_be_whole(monkeypatch, target):
    layer, x = nn.Linear(64, 21), correlated(256, 64)
    whole = qfx.quantize(layer, x, target=target, effort=2)
    monkeypatch.setattr("qfx.passes.recover.feedback._MOST_VALUES", 64 * 8)
    assert torch.equal(qfx.quantize(layer, x, target=target, effort=2)(x), whole(x))


@pytest.mark.parametrize("channels", [3, 16])
def test_compensated_rounding_keeps_weights_safe_without_vnni(channels):
    conv = nn.Conv2d(channels, 64, 3)
    nn.init.uniform_(conv.weight, 0.98, 1)
    q = qfx.quantize(conv, correlated(16, channels, 8, 8), target="cpu-avx2", effort=2)
    [weight] = [constant_of(n.args[0]) for n in q.graph.nodes if n.target is qdq.DQ_PER_CHANNEL]
    assert weight.int().movedim(1, -1).flatten(1)[:, :26].unflatten(1, (-1, 2)).sum(2).max() <= 128
    assert qfx.inspect(qfx.lower(q)).executed_int8_share == 1


def outliers(count):
    x = torch.randn(count, 16, 32)
    x[..., 3] = x[..., 3] * 30 + 100
    return x


def test_smoothing_keeps_the_function_and_tames_an_outlier_channel():
    model = Function(lambda x, a, b: a(x) * b(x), nn.Linear(32, 8), nn.Linear(32, 8, bias=False))
    for layer in model.children():
        layer.weight.data[:, 3] /= 50
    data, new = [outliers(16)], outliers(8)
    smooth = run(model, data, P.Annotate(VNNI), P.SmoothQuant(data))
    assert sqnr(model(new), smooth(new)) > 100
    q = quantized(model, data, VNNI, early=[P.SmoothQuant(data)])
    assert sqnr(model(new), q(new)) > sqnr(model(new), quantized(model, data, VNNI)(new)) + 10
    assert sum(node.target is qdq.Q for node in q.graph.nodes) == 1


@pytest.mark.parametrize("fold", [False, True])
def test_smoothing_the_models_own_weights_gives_what_smoothing_a_copy_does(fold):
    model, data = nn.Linear(32, 8), [outliers(16)]
    before, options = model.weight.clone(), {"target": "cpu-w4", "fold_weights": fold}
    borrowed = qfx.quantize(model, data, **options)
    copied = qfx.quantize(model, data, passes=lambda steps: steps, **options)
    assert torch.equal(model.weight, before)
    model.weight.data.zero_()
    assert any("input_factor" in name for name in borrowed.state_dict())
    assert {type(x) for x in borrowed.state_dict().values()} == {torch.Tensor}
    torch.testing.assert_close(borrowed.state_dict(), copied.state_dict(), rtol=0, atol=0)
    assert torch.equal(borrowed(*data), copied(*data))


@pytest.mark.parametrize("conv", [nn.Conv1d, nn.Conv2d])
@pytest.mark.parametrize(("activation", "multiplies"), [(nn.ReLU, 0), (nn.Hardswish, 1)])
@torch.no_grad()
def test_smoothing_evens_out_the_channels_of_a_depthwise_conv(conv, activation, multiplies):
    model = nn.Sequential(conv(4, 8, 1), activation(), conv(8, 16, 3, padding=1, groups=8))
    model[0].weight[3] *= 100
    model[2].weight[6:8] /= 100
    data, new = (torch.randn(16, 4, *[12] * (model[0].weight.ndim - 2)) for _ in range(2))
    smooth = run(model, [data], P.Annotate(VNNI), P.SmoothQuant([data]))
    assert sqnr(model(new), smooth(new)) > 100
    assert (
        sum(node.target is torch.ops.aten.mul.Tensor for node in smooth.graph.nodes) == multiplies
    )
    plain, fast = (qfx.lower(qfx.quantize(model, [data], effort=effort)) for effort in (0, 1))
    assert sqnr(model(new), fast(new)) > sqnr(model(new), plain(new)) + 10
    assert qfx.inspect(fast).executed_int8_share == 1


@pytest.mark.parametrize("groups", [1, 2])
@torch.no_grad()
def test_smoothing_tames_an_outlier_channel_between_gelu_and_any_conv(groups):
    model = nn.Sequential(nn.Conv1d(4, 8, 1), nn.GELU(), nn.Conv1d(8, 6, 3, groups=groups))
    model[0].weight[7] *= 100
    model[2].weight[-6 // groups :, -1] /= 100
    data, new = torch.randn(16, 4, 40), torch.randn(16, 4, 40)
    assert sqnr(model(new), run(model, [data], P.Annotate(VNNI), P.SmoothQuant([data]))(new)) > 100
    plain, fast = (qfx.lower(qfx.quantize(model, [data], effort=effort)) for effort in (0, 1))
    assert sqnr(model(new), fast(new)) > sqnr(model(new), plain(new)) + 10
    assert qfx.inspect(fast).executed_int8_share == 1


@pytest.mark.parametrize("batch_size", [1, 4, 8])
@torch.no_grad()
def test_smoothing_leaves_room_for_neurons_that_no_calibration_sample_fires(batch_size):
    def pictures(neurons):
        """One channel is always large, and each picture fires its own neuron in every token."""
        x = torch.randn(len(neurons), 32, 256) * 0.1
        x[..., 0] *= 100
        x[torch.arange(len(neurons)), :, neurons] += 5
        return x

    layer, data, new = nn.Linear(256, 8), pictures(range(1, 9)), pictures(range(9, 17))
    layer.weight[:, 0] /= 100
    q = qfx.quantize(layer, data.split(batch_size))
    assert sqnr(layer(new), q(new)) > sqnr(layer(data), q(data)) - 6  # Twice the error.


def test_smoothing_does_not_fit_the_chance_peaks_of_a_few_samples():
    def sparse():
        return torch.randn(4, 32, 256) * 0.02 + (torch.rand(4, 32, 256) < 0.005) * 5

    layer, data, new = nn.Linear(256, 8), [sparse()], sparse()
    smooth = quantized(layer, data, VNNI, early=[P.SmoothQuant(data)])
    assert sqnr(layer(new), smooth(new)) > sqnr(layer(new), quantized(layer, data, VNNI)(new)) - 1


def test_rows_of_zeros_stay_exact():
    layer, x = nn.Linear(32, 8, bias=False), outliers(16)
    x[:, -2:] = 0
    assert not qfx.quantize(layer, x)(x)[:, -2:].any()


def test_smoothing_leaves_an_even_input_alone():
    data = [torch.randn(16, 16, 32)]
    assert not P.SmoothQuant(data)(run(nn.Linear(32, 8), data, P.Annotate(VNNI))).modified


def test_equalization_keeps_the_function_and_helps_per_tensor_weights():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8), nn.ReLU(), nn.Conv2d(8, 4, 1)
    )
    spread = torch.logspace(-1.5, 1.5, 8)
    model[2].weight.data *= spread[:, None, None, None]
    model[2].bias.data *= spread
    model[4].weight.data /= spread[:, None, None]
    data = images()
    assert sqnr(model(data[0]), run(model, data, P.Equalize())(data[0])) > 100
    target = dataclasses.replace(VNNI, weight=dataclasses.replace(VNNI.weight, axis=None))
    plain, equalized = (
        sqnr(model(data[0]), qfx.quantize(model, data, target=target, effort=effort)(data[0]))
        for effort in (0, 1)
    )
    assert equalized > plain + 10


def test_equalization_takes_channels_last_weights():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3))
    model, data = model.to(memory_format=torch.channels_last), images()
    assert sqnr(model(data[0]), run(model, data, P.Equalize())(data[0])) > 100


@pytest.mark.parametrize("gain, highest", [(20, 6), (1, None)])
def test_a_clipped_range_has_headroom_only_within_a_clamps_bounds(gain, highest):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU6(), nn.Linear(4, 4))
    x = torch.randn(8, 4) * gain
    _, second = qfx.quantize(model, x).graph.find_nodes(op="call_function", target=qdq.Q)
    _, scale, zero_point, _, qmax, _ = second.args
    expected = highest or 1.25 * model[:2](x).max().item()
    assert (qmax - zero_point) * scale == pytest.approx(expected, rel=1e-5 if highest else 0.1)


def test_qnnpack_is_the_same_at_every_effort():
    model, data = residual(), images()
    results = [qfx.quantize(model, data, target="qnnpack", effort=e)(data[0]) for e in (0, 2)]
    assert torch.equal(*results)


class Block(nn.Module):
    def __init__(self, pick, causal=False):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(8, 8) for _ in range(4))
        self.norm, self.pick, self.causal = nn.LayerNorm(8), pick, causal

    def forward(self, x):
        q, k, v = (
            f(x).view(x.shape[0], -1, 2, 4).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        mask = None if self.causal else x[:, None, :, :1] + x[:, None, None, :, 1]
        mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=self.causal)
        mixed = mixed.transpose(1, 2).reshape(x.shape)
        return self.pick(self.norm(F.gelu(self.out(mixed)) + x))


@pytest.mark.parametrize(
    ("pick", "causal", "on_one_token"),
    [
        (lambda y: y[:, 0], False, ["q", "out"]),
        (lambda y: y[:, -1:, :], False, ["q", "out"]),
        (lambda y: y[:, 2:3] * y[:, 2, None], False, ["q", "out"]),
        (lambda y: y[:, 1], True, ["out"]),
        (lambda y: y[:, 0] + y[:, 1], False, []),
        (lambda y: y[:, 0] + y.mean(1), False, []),
        (lambda y: y[..., 0], False, []),
    ],
)
def test_a_slice_moves_up_only_where_that_is_exact(pick, causal, on_one_token):
    model = Block(pick, causal)
    graph = qfx.capture(model, torch.randn(1, 6, 8), dynamic_shapes={"x": [1]})
    hoisted = qfx.Pipeline([P.Canonicalize(), P.HoistSlices()])(graph).graph_module
    x = torch.randn(3, 9, 8)
    torch.testing.assert_close(hoisted(x), model(x))
    torch.testing.assert_close(qfx.lower(hoisted)(x), model(x), atol=1e-4, rtol=0)
    assert [x.name for x in qfx.inspect(hoisted).layers if x.multiply_adds == 64] == on_one_token
    assert not P.HoistSlices()(hoisted).modified


SHARDED = """
import sys, torch, torch.distributed as dist, qfx
from tests.passes.test_recovery import shards
rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=2)
model, data = shards()
for effort in (0, 1, 2):
    qfx.save(qfx.quantize(model, iter(data[rank]), effort=effort), f"{folder}/{effort}-{rank}.qfx")
try:
    qfx.quantize(model, data[rank], target="qnnpack")
except qfx.Error as error:
    print(error)
"""


def shards():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 4))
    return model, [[outliers(4), outliers(4)], [outliers(6) * 2]]


def test_two_processes_with_a_shard_each_end_with_the_same_model(tmp_path):
    commands = [[sys.executable, "-c", SHARDED, str(rank), tmp_path] for rank in (0, 1)]
    processes = [
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands
    ]
    try:
        said = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert all("cannot be merged across processes" in text for text in said)
    model, (first, second) = shards()
    x = second[0]
    for effort in (0, 1, 2):
        a, b = (qfx.load(tmp_path / f"{effort}-{rank}.qfx")(x) for rank in (0, 1))
        assert torch.equal(a, b)
        assert sqnr(model(x), a) > sqnr(model(x), qfx.quantize(model, first, effort=effort)(x)) + 10
    whole = qfx.quantize(model, first + second, effort=0)
    assert torch.equal(qfx.load(tmp_path / "0-0.qfx")(x), whole(x))


def test_bias_correction_takes_memory_in_proportion_to_an_inputs_length():
    with torch.profiler.profile(profile_memory=True) as seen:
        qfx.quantize(nn.Conv1d(1, 2, 10, 5, 3), [torch.randn(1, 1, 16000) for _ in range(2)])
    assert max(event.cpu_memory_usage for event in seen.events()) < 16000 * 1000


def test_a_four_bit_layer_makes_up_for_the_layers_before_it():
    """The first one's error is a linear function of its result, which the second can subtract."""

    def residual(x, first, second):
        return (y := first(x)) + second(y)

    model = Function(residual, nn.Linear(64, 64), nn.Linear(64, 64)).eval()
    nn.init.orthogonal_(model.part0.weight)
    model.part1.weight.data /= 100  # So that its own rounding hardly counts.
    data, x = torch.randn(2, 64, 128, 64)
    both = qfx.quantize(model, data, target="cpu-w4")
    first_alone = qfx.quantize(model, data, target="cpu-w4", exclude="part1")
    with torch.no_grad():
        assert sqnr(model(x), both(x)) > sqnr(model(x), first_alone(x)) + 6


def test_four_bit_layers_may_get_rows_that_the_data_selects():
    def selecting(x, first, second):
        return second((y := first(x))[y[:, 0] > 0]).sum(0)

    model, x = Function(selecting, nn.Linear(64, 64), nn.Linear(64, 8)).eval(), torch.randn(999, 64)
    with torch.no_grad():
        assert sqnr(model(x), qfx.quantize(model, x, target="cpu-w4")(x)) > 20
