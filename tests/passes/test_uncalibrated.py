"""Layers that calibration reaches with no rows, or only with zeros."""

import dataclasses

import pytest
import torch
from torch import nn

import qfx
from qfx import testing
from qfx.ir.numbers import qdq
from tests.models import Function, sqnr
from tests.passes.test_by_hand import stepwise


def is_rare(x):
    """No one value is unusual, so an NPU, which rounds all of them, still routes such a row."""
    return (x[:, :6] > 1).all(1)


def masked(x, common, rare):
    chosen = is_rare(x)[:, None]
    return common(x * ~chosen) + rare(x * chosen)


def gathered(x, common, rare):
    [rows] = is_rare(x).nonzero(as_tuple=True)
    return common(x * ~is_rare(x)[:, None]).index_add(0, rows, rare(x[rows]))


def experts(route):
    return Function(
        route, nn.Linear(16, 16), nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16))
    )


def usual():
    return [torch.randn(32, 16) for _ in range(4)]


def observed_by(observer):
    cpu = qfx.get_target("cpu")
    return dataclasses.replace(cpu, activation=qfx.Spec(dtype=torch.uint8, observer=observer))


OPTIONS = [
    *({"effort": effort} for effort in (0, 1, 2)),
    *({"target": name} for name in ("cpu-avx2", "migraphx", "tensorrt", "ryzenai", "ryzenai-int8")),
    *({"target": observed_by(x)} for x in ("histogram", torch.ao.quantization.MinMaxObserver)),
    {"flow": stepwise},
]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("route, reason", [(masked, "only zeros"), (gathered, "no rows")])
@torch.no_grad()
def test_an_expert_that_was_never_chosen_stays_as_it_is(route, reason, options):
    model, batches, options = experts(route), usual(), {"effort": 0, **options}
    with pytest.warns(qfx.Warning, match=rf"'part1\.0' \(linear\): .* with {reason}"):
        if options.pop("flow", None):
            graph = stepwise(qfx.capture(model, batches[0]), batches)
        else:
            graph = qfx.quantize(model, batches, **options)
    in_float = {layer.name: layer.reason for layer in qfx.inspect(graph).in_float}
    assert list(in_float) == ["part1.0", "part1.2"]
    assert reason in in_float["part1.0"]
    assert torch.equal(graph.get_parameter("part1.2.weight"), model.part1[2].weight)
    x = torch.randn(8, 16).clamp(-2, 2).index_fill(1, torch.arange(6), 1.5)
    assert sqnr(model(x), graph(x)) > 25
    assert all(node.args[1] > 1e-4 for node in graph.graph.nodes if node.target is qdq.Q)


@torch.no_grad()
def test_a_shared_observer_does_not_hide_a_layer_that_saw_only_zeros():
    def forward(x, a, b):
        rare = x * is_rare(x)[:, None]
        return a(torch.cat([x, rare], 1)), b(rare)

    model = Function(forward, nn.Linear(32, 8), nn.Linear(16, 8))
    with pytest.warns(qfx.Warning, match="off the NPU"):
        graph = qfx.quantize(model, usual(), target="ryzenai")
    assert [layer.name for layer in qfx.inspect(graph).in_float] == ["part1"]


@torch.no_grad()
def test_a_dead_gate_keeps_only_its_own_layer_in_float():
    first, second, last = (nn.Linear(16, 16) for _ in range(3))
    first.bias.fill_(-100)
    model = Function(lambda x, a, b, c: c(x * b(a(x).relu()).sigmoid()), first, second, last)
    with pytest.warns(qfx.Warning, match="part1"):
        graph = qfx.quantize(model, usual())
    assert [layer.name for layer in qfx.inspect(graph).in_float] == ["part1"]


@torch.no_grad()
def test_calibrating_on_zeros_leaves_the_float_model():
    model, x = (
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3)),
        torch.randn(2, 3, 8, 8),
    )
    with pytest.warns(qfx.Warning, match="only zeros"):
        graph = qfx.quantize(model, torch.zeros(4, 3, 8, 8), effort=2)
    testing.assert_round_trips(graph, [x])
    torch.testing.assert_close(qfx.lower(graph)(x), model(x))


def test_the_reference_target_warns_and_stays_equal_to_the_reference():
    model, batches = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 4)), [torch.zeros(4, 16)]
    with pytest.warns(qfx.Warning, match="wrong on other data"):
        graph = qfx.quantize(model, batches, target="qnnpack")
    testing.assert_same_quantization(testing.fx_reference(model, batches), graph, usual())


@pytest.mark.parametrize("effort", [0, 1])
@pytest.mark.parametrize(
    "expert",
    [
        lambda x, routed, norm, a, b: b(a(norm(routed)).relu()),
        lambda x, routed, norm, a, b: b(a(routed) * x.sigmoid()),
    ],
)
@torch.no_grad()
def test_zeros_are_noticed_behind_a_norms_bias_and_a_gate(expert, effort):
    def forward(x, common, *parts):
        chosen = is_rare(x)[:, None]
        return common(x * ~chosen) + expert(x, x * chosen, *parts)

    norm = nn.LayerNorm(16)
    norm.bias.normal_(std=0.05)
    model = Function(forward, nn.Linear(16, 16), norm, nn.Linear(16, 16), nn.Linear(16, 16))
    with pytest.warns(qfx.Warning, match="part2"):
        graph = qfx.quantize(model, usual(), effort=effort)
    x = torch.randn(8, 16).index_fill(1, torch.arange(6), 1.5)
    assert [layer.name for layer in qfx.inspect(graph).in_float] == ["part2", "part3"]
    assert sqnr(model(x), graph(x)) > 40


@pytest.mark.parametrize(
    "batches", [[torch.ones(4, 16)] * 3, list(torch.eye(16).split(1)), [torch.randn(1, 16)]]
)
def test_plain_data_that_repeats_itself_still_calibrates(batches):
    graph = qfx.quantize(nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 4)), batches)
    assert qfx.inspect(graph).int8_share == 1
