"""Each output is judged as what it is."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qfx
from qfx.report.measures import Kind, errors, probe
from tests.models import Function, sqnr

pytestmark = pytest.mark.usefixtures("no_gradients")


class Masked(nn.Module):
    def __init__(self, end):
        super().__init__()
        self.fc, self.end = nn.Linear(16, 16), end

    def forward(self, x, attention_mask):
        return self.end(self.fc(x))


def compared(end, x=None, mask=None):
    model, seen = Masked(end), (torch.randn(8, 6, 16), torch.ones(8, 6, dtype=torch.long))
    batch = seen if x is None else (x, mask)
    graph = qfx.quantize(model, [seen], effort=0)
    return qfx.compare(model, graph, [batch]), model(*batch), graph(*batch)


@pytest.mark.parametrize(
    "end, measures",
    [
        (lambda y: y * 5, ["KL divergence"]),
        (lambda y: y.mean(1) * 9, ["KL divergence"]),
        (lambda y: {"logits": y[..., :2], "hidden_states": [y]}, ["KL divergence"]),
        (lambda y: y * 500, ["SQNR"]),
        (lambda y: y[..., :3] * 5, ["SQNR"]),
        (lambda y: (y * 5).tanh(), ["SQNR"]),
        (lambda y: F.layer_norm(y, [16]), ["cosine"]),
        (lambda y: F.normalize(y.mean(1)), ["cosine"]),
        (lambda y: {"text_embeds": y[:, 0], "scale": y.exp()}, ["cosine", "SQNR"]),
        (lambda y: y.gather(2, y.argsort(2)), []),
    ],
)
def test_an_outputs_measure_follows_from_its_name_or_from_how_it_is_made(end, measures):
    assert [score.measure for score in compared(end)[0].scores] == measures


def test_an_offset_flatters_the_sqnr_of_logits_but_not_their_verdict():
    report, expected, actual = compared(lambda y: {"logits": y * 300 + 1e4})
    a, b = (x["logits"].log_softmax(-1) for x in (expected, actual))
    assert report.kl_divergence == pytest.approx(
        float(F.kl_div(b, a, reduction="sum", log_target=True)) / 48, rel=1e-3
    )
    assert report.top1_agreement == pytest.approx(
        float((a.argmax(2) == b.argmax(2)).float().mean())
    )
    assert report.sqnr > 60 and not report.scores[0].passes
    assert "keeps the float model's quality" not in str(report)


def test_padding_does_not_count():
    x, mask = torch.randn(4, 6, 16), (torch.arange(6) < 4).long().expand(4, 6)
    x[:, 4:] *= 7
    report, expected, actual = compared(lambda y: F.layer_norm(y, [16]), x, mask)
    cosines = F.cosine_similarity(expected, actual, -1)
    assert report.scores[0].value == pytest.approx(float(cosines[:, :4].mean()), abs=1e-6)
    assert report.scores[0].passes and cosines.mean() < 0.99
    assert report.sqnr == pytest.approx(sqnr(expected[:, :4], actual[:, :4]), abs=1e-3)


@pytest.mark.parametrize("kind", Kind)
def test_a_probes_squared_product_with_a_small_change_is_that_changes_error(kind):
    x, change, generator = torch.randn(5, 12) * 2, torch.randn(5, 12) / 30, torch.Generator()
    products = torch.stack([(probe(kind, x, generator) * change).sum() for _ in range(4000)])
    error = change.norm() ** 2 / x.norm() ** 2
    error = error if kind is Kind.VALUES else errors(kind, x, x + change).mean()
    assert float(products.square().mean()) == pytest.approx(float(error), rel=0.1)


def test_a_cache_is_not_judged():
    model = Function(
        lambda x, f: {"y": (y := f(x)).tanh(), "past_key_values": [y]}, nn.Linear(4, 4)
    )
    report = qfx.compare(model, qfx.quantize(model, x := torch.randn(8, 4)), x)
    assert [score.output for score in report.scores] == ["y"]
