"""`quantize` checks its own result, and repairs it. The float model is the oracle."""

import copy
import dataclasses
import warnings

import pytest
import torch
from torch import nn

import qfx
from qfx.drivers.recipes import Recipe
from tests.models import Function, images, residual, sqnr

pytestmark = pytest.mark.usefixtures("no_gradients")


def tokens(batches=6):
    return [torch.randn(4, 12, 32) for _ in range(batches)]


def with_huge_tokens():
    """The first token is a thousand times the others in one layer's input, as in some decoders."""

    def forward(x, first, hurt, last):
        size = torch.where(torch.arange(x.shape[1])[:, None] == 0, 1000.0, 1.0)
        return last(hurt(first(x).tanh() * size) / size)

    return Function(forward, *(nn.Linear(32, 32, bias=False) for _ in range(3)))


def changed(graph):
    return {x.name: x.reason for x in qfx.inspect(graph).layers if "quality" in (x.reason or "")}


@pytest.mark.parametrize("source", [list, iter, torch.cat])
def test_a_model_that_is_fine_comes_out_as_if_it_were_not_checked(source, monkeypatch):
    model, data = residual(), images()
    graph = qfx.quantize(model, source(data))
    monkeypatch.setattr(Recipe, "run", Recipe.unchecked)
    unchecked = qfx.quantize(model, source(data))
    torch.testing.assert_close(graph.state_dict(), unchecked.state_dict(), rtol=0, atol=0)
    verdict = qfx.inspect(graph).verdict
    assert verdict.score.passes and verdict.held_out and not verdict.repaired


@pytest.mark.parametrize("target", ["cpu", "gpu", "tensorrt"])
def test_only_the_layer_that_does_the_damage_is_repaired(target, tmp_path):
    model, [*data, unseen] = with_huge_tokens(), tokens()
    assert sqnr(model(unseen), qfx.quantize(model, data, target=target, effort=0)(unseen)) < 5
    qfx.save(qfx.quantize(model, data, target=target), tmp_path / "m.qfx")
    graph = qfx.load(tmp_path / "m.qfx")
    assert sqnr(model(unseen), graph(unseen)) > 30
    assert changed(graph) == {"part1": "the model's quality needs a scale for each token"}
    report = qfx.inspect(graph)
    assert (
        report.int8_share == 1 and report.verdict.unrepaired < 5 < 30 < report.verdict.score.value
    )
    assert "passes: SQNR" in str(report) and "part1" in str(report)


def test_a_layer_whose_channels_differ_gets_its_input_in_float():
    """A tied table is not smoothed, and one huge channel leaves the others no steps."""

    def forward(ids, table, mix, offset):
        return nn.functional.linear(mix(table(ids)) + offset, table.weight)

    offset = torch.zeros(32).index_fill(0, torch.tensor(3), 300)
    model = Function(forward, table := nn.Embedding(50, 32), nn.Linear(32, 32), offset)
    table.weight[:, 3] *= 0.001
    *data, unseen = (torch.randint(50, (8, 10)) for _ in range(7))
    graph = qfx.quantize(model, data)
    [reason] = changed(graph).values()
    assert "its input in float" in reason and qfx.inspect(graph).in_float == ()
    expected, actual = (x(unseen).log_softmax(-1) for x in (model, qfx.lower(graph, strict=True)))
    assert (expected.exp() * (expected - actual)).sum(-1).mean() < 0.015


def test_four_bits_are_widened_where_they_do_the_damage():
    layers = [nn.Linear(64, 64, bias=False) for _ in range(3)]
    layers[1].weight.mul_(0.2)[:, 0] = 1  # It reads a channel that is always 0.
    layers[0].weight[0] = 0
    model, x = nn.Sequential(*layers), torch.randn(2, 64)
    steps = lambda usual: [x for x in usual if not isinstance(x, qfx.passes.SmoothQuant)]  # noqa: E731
    graph = qfx.quantize(model, x, target="cpu-w4", passes=steps)
    assert changed(graph) == {"1": "the model's quality needs 8 bits"}
    assert sqnr(model(unseen := torch.randn(64, 64)), graph(unseen)) > 12


def test_the_check_has_the_ranges_that_the_other_samples_set():
    model, data = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32)), tokens()
    data[-1] *= 6  # With its own range this batch would pass.
    assert qfx.inspect(qfx.quantize(model, data)).verdict.unrepaired < 15
    assert not qfx.inspect(qfx.quantize(model, data[0][:1])).verdict.held_out


def test_a_model_that_no_repair_saves_gets_a_warning_and_stays_quantized():
    model = Function(lambda x, f: (f(x) * 1e4).sin(), nn.Linear(32, 32))
    with pytest.warns(qfx.Warning, match="falls short: SQNR of output"):
        report = qfx.inspect(qfx.quantize(model, tokens()))
    assert not report.verdict.score.passes and not report.in_float


def test_a_model_without_gradients_is_repaired_too():
    inner = with_huge_tokens()
    model = Function(lambda x, f: f(x).detach().mul(1e4).round() / 1e4, inner)
    graph, x = qfx.quantize(model, tokens()), tokens()[0]
    assert list(changed(graph)) == ["part0.part1"] and sqnr(model(x), graph(x)) > 30


@pytest.mark.parametrize("options", [{"effort": 0}, {"target": "qnnpack"}])
def test_effort_0_and_the_reference_flow_are_not_checked(options):
    graph = qfx.quantize(with_huge_tokens(), tokens(), **options)
    assert qfx.inspect(graph).verdict is None and not changed(graph)


def test_the_check_changes_no_buffer_and_draws_no_random_number():
    model, data = with_huge_tokens(), tokens()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        assert changed(qfx.quantize(model, data))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("scale, unlike", [(1, False), (3, False), (255, True), (1 / 255, True)])
def test_an_input_unlike_the_calibration_data_is_named_with_both_ranges(scale, unlike):
    model, x = residual(), torch.rand(8, 3, 12, 12)
    graph = qfx.quantize(model, x)
    with warnings.catch_warnings(record=True, action="always") as caught:
        (fast := qfx.lower(graph))(torch.zeros_like(x))
        fast(x * scale), fast(x * scale)
    messages = [str(one.message) for one in caught if one.category is qfx.Warning]
    assert messages == list(qfx.compare(model, graph, x * scale).unlike)
    phrases = "input x", f"to {float(x.max()) * scale:.3g}, but", f"to {float(x.max()):.3g}, so"
    assert [all(phrase in text for phrase in phrases) for text in messages] == [True] * unlike


def test_a_budget_can_be_on_the_divergence_of_logits():
    model = Function(lambda x, f: {"logits": f(x) * 9}, with_huge_tokens())
    graph = qfx.quantize(model, tokens(), budget=qfx.Budget(kl=0.01))
    assert [layer.name for layer in qfx.inspect(graph).in_float] == ["part0.part1"]
    with pytest.raises(qfx.Error, match="logits by KL divergence"):
        qfx.quantize(model, tokens(), budget=qfx.Budget(cosine=0.99))
    assert dataclasses.replace(qfx.Budget(kl=0.01), kl=None, cosine=0.9).cosine == 0.9
