import pytest
import torch
from torch import nn

import qfx
from tests.models import sqnr


def fragile():
    """The third layer reads a tensor whose one large channel leaves the others a few steps."""
    model = nn.Sequential(*(layer for _ in range(5) for layer in (nn.Linear(32, 32), nn.Tanh())))
    model[3] = nn.Identity()
    model[2].bias.data[0] = 100
    model[4].weight.data[:, 0] = 0
    return model


def data():
    return [torch.randn(32, 32) for _ in range(8)]


def test_only_the_sensitive_layer_stays_in_float():
    model, new = fragile(), torch.randn(256, 32)
    assert sqnr(model(new), qfx.quantize(model, data(), effort=0)(new)) < 25
    q = qfx.quantize(model, iter(data()), effort=0, budget=qfx.Budget(sqnr=35))
    [layer] = qfx.inspect(q).in_float
    assert (layer.name, layer.reason) == ("4", "the accuracy budget needs it in float")
    assert sqnr(model(new), q(new)) > 35


def test_a_budget_that_is_met_already_costs_nothing():
    q = qfx.quantize(fragile(), torch.randn(64, 32), budget=qfx.Budget(sqnr=5))
    assert qfx.inspect(q).int8_share == 1


def test_the_users_own_metric_and_drop():
    model, new = fragile(), torch.randn(256, 32)
    expected = model(new).detach()
    budget = qfx.Budget(metric=lambda m: -(m(new) - expected).abs().mean(), drop=0.002)
    q = qfx.quantize(model, data(), effort=0, budget=budget)
    assert [layer.name for layer in qfx.inspect(q).in_float] == ["4"]


def test_the_judging_data_sets_no_range():
    batches = data()
    batches[3] *= 50
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    q = qfx.quantize(model, batches, effort=0, budget=qfx.Budget(sqnr=-10))
    rest = qfx.quantize(model, batches[:3] + batches[4:7], effort=0)
    assert torch.equal(q(batches[3]), rest(batches[3]))


def test_a_budget_that_cannot_be_met_says_so():
    with pytest.raises(qfx.Error, match=r"cannot be met.*SQNR must reach 120.*the best is"):
        qfx.quantize(fragile(), data(), effort=0, budget=qfx.Budget(sqnr=120))


@pytest.mark.parametrize(
    "options", [{}, {"metric": len}, {"sqnr": 30, "drop": 1}, {"sqnr": torch.nan}]
)
def test_a_budget_needs_one_kind_of_floor(options):
    with pytest.raises(qfx.Error, match="Budget"):
        qfx.Budget(**options)
