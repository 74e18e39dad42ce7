import html.parser
import json

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import qfx
from tests.drivers.test_budget import data, fragile
from tests.models import images, residual, sqnr

NAME = "<script>alert('&')</script><img src=x>\""


def test_inspect_counts_multiply_adds_as_pytorch_does():
    model, batches = residual(), images()
    with FlopCounterMode(display=False) as counter:
        model(batches[0])
    report = qfx.inspect(qfx.quantize(model, batches, exclude="conv"))
    flops = counter.get_flop_counts()["Residual.conv"].values()
    assert report.multiply_adds == counter.get_total_flops() / 2
    assert report.int8_share == pytest.approx(1 - sum(flops) / counter.get_total_flops())
    assert "conv (conv2d)" in str(report)
    assert "excluded by 'conv'" in str(report)


def test_compare_measures_on_all_the_batches():
    model, new = fragile(), data()
    fast = qfx.lower(qfx.quantize(model, data(), effort=0))
    found = qfx.compare(model, fast, ((x, torch.zeros(32)) for x in new))
    expected, actual = model(torch.cat(new)), torch.cat([fast(x) for x in new])
    assert found.samples == 256
    assert found.sqnr == pytest.approx(sqnr(expected, actual), abs=0.01)
    assert found.top1_agreement == (expected.argmax(1) == actual.argmax(1)).double().mean() < 1
    assert found.float_size == sum(p.nbytes for p in model.parameters()) > 2 * found.size
    assert json.loads(json.dumps(found.to_dict()))["in_pytorch"] == []


def test_compare_says_that_a_graph_is_only_simulated():
    model = residual()
    assert "only simulates int8" in str(qfx.compare(model, qfx.quantize(model, images()), images()))


def test_a_layers_sensitivity_is_the_sqnr_with_it_alone_quantized():
    model, calibration, x = fragile(), data(), torch.randn(4, 32)
    layers = qfx.compare(model, qfx.quantize(model, calibration, effort=0), x).layers
    assert [layer.name for layer in layers] == ["0", "2", "4", "6", "8"]
    for layer in layers:
        others = [other.name for other in layers if other is not layer]
        alone = qfx.quantize(model, calibration, effort=0, exclude=others)
        assert layer.sensitivity == pytest.approx(sqnr(model(x), alone(x)), abs=0.01)


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links |= {value for key, value in attributes if key in ("src", "href")}

    def handle_data(self, text):
        self.text += text


def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    model = nn.Sequential()
    model.add_module(NAME, fragile())
    model.add_module(f"float{NAME}", nn.Linear(32, 2))
    qfx.save(qfx.quantize(model, data(), effort=0, exclude="float*"), tmp_path / "m.qfx")
    found = qfx.compare(model, qfx.lower(qfx.load(tmp_path / "m.qfx")), data())
    found.save(tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert not page.tags & {"script", "img"}
    assert page.links == {"data:,"}
    assert f"{NAME}.4" in page.text
    assert f"float{NAME}" in page.text
    assert "Keep the most sensitive layers in float" in page.text
    assert found._repr_html_() in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("lowered", [False, True])
def test_the_callers_autocast_does_not_change_a_report(lowered):
    model, batches = fragile(), data()
    q = qfx.quantize(model, batches, effort=0, exclude="0")
    q = qfx.lower(q) if lowered else q

    def facts():
        found = qfx.compare(model, q, batches[:2])
        return found.sqnr, found.top1_agreement, found.layers, qfx.inspect(q).to_dict()

    expected = facts()
    with torch.autocast("cpu", torch.bfloat16):
        assert facts() == expected


def test_a_comparison_that_fails_leaves_the_model_and_gradients_as_they_were():
    model = fragile().train()
    other = qfx.quantize(nn.Linear(32, 3), data())
    with pytest.raises(qfx.Error, match="differ in shape"):
        qfx.compare(model, other, data())
    assert model.training
    assert torch.is_grad_enabled()
