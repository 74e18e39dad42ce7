"""`partial=True`, for models that cannot be captured whole."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torchvision import models
from torchvision.models import detection

import qfx
from bench.coverage.zoo import as_if_trained
from qfx.testing import assert_same_outputs
from tests.models import images, sqnr


def block(channels=4):
    return nn.Sequential(nn.Conv2d(channels, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 4, 1))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.heads = block(3), nn.ModuleList([block(), block()])

    def forward(self, x):
        y = self.stem(x) * self.stem[0].weight.norm()
        if x.mean() > 0:
            return self.heads[0](y)
        return self.heads[1](y)


def both_ways():
    return [x + shift for x, shift in zip(images(4), (0.5, -0.5) * 2, strict=True)]


def test_the_error_names_the_line_and_the_option():
    with pytest.raises(qfx.Error, match=r"(?s)if x.mean\(\) > 0.*partial=True"):
        qfx.quantize(Branching(), both_ways())


@torch.no_grad()
def test_both_branches_are_quantized_lowered_and_reported_in_the_models_names():
    model, batches = Branching(), both_ways()
    before = copy.deepcopy(model)
    quantized = qfx.quantize(model, iter(batches), partial=True, exclude="heads.1.2")
    assert list(quantized.parts) == ["stem", "heads.0", "heads.1"]
    assert model.training
    assert_same_outputs(before, model, batches)
    lowered = qfx.lower(quantized)
    for x in (*batches[:2], torch.randn(1, 3, 9, 15) + 0.5):
        assert 25 < sqnr(model(x), quantized(x)) < 60
        assert 25 < sqnr(model(x), lowered(x)) < 60
    assert_same_outputs(quantized, copy.deepcopy(quantized), batches)
    report = qfx.inspect(lowered)
    assert [layer.name for layer in report.in_float] == ["heads.1.2"]
    assert report.partitions == 3
    assert report.executed_int8_share > 0.9
    assert "x.mean() > 0" in str(report)
    assert qfx.compare(model, lowered, batches).sqnr > 25
    with pytest.raises(qfx.Error, match="quantized in parts"):
        qfx.export(quantized, "never.onnx")


def test_a_branch_that_calibration_never_takes_stays_in_float_with_a_warning():
    model, batches = Branching(), both_ways()
    with pytest.warns(qfx.Warning, match=r"No calibration batch reached.*'heads.1"):
        quantized = qfx.quantize(model, batches[::2], partial=True)
    assert list(quantized.parts) == ["stem", "heads.0"]
    assert sqnr(model(batches[1]), quantized(batches[1])) > 25


def test_a_model_that_can_be_captured_whole_gives_one_graph():
    assert isinstance(qfx.quantize(block(3), images(), partial=True), torch.fx.GraphModule)


def test_a_mistyped_exclusion_is_still_an_error():
    with pytest.raises(qfx.Error, match="matches nothing"):
        qfx.quantize(Branching(), both_ways(), partial=True, exclude="haeds")


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.last = nn.Conv2d(3, 4, 1), None

    def forward(self, x, found):
        self.last = self.conv(x)
        found.append(self.last * 2)
        return self.last.relu()


class ReadsSideEffects(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.weight = Remembering(), nn.Parameter(torch.randn(5, 12))

    def forward(self, x):
        found = []
        y = self.inner(x, found) + self.inner.last + found[0]
        return nn.functional.linear(y if x.sum() > 0 else -y, self.weight)


@torch.no_grad()
def test_side_effects_stay_in_python_and_layers_called_there_count_as_float():
    model, batches = ReadsSideEffects(), images()
    quantized = qfx.quantize(model, batches, partial=True)
    assert list(quantized.parts) == ["inner.conv"]
    assert sqnr(model(batches[1]), quantized(batches[1])) > 30
    assert qfx.inspect(quantized).int8_share == 3 / (3 + 5)


@torch.no_grad()
def test_a_torchvision_detector_has_all_its_layers_in_int8_and_finds_the_same_boxes():
    body = models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1])
    backbone = detection.backbone_utils.BackboneWithFPN(body, {"layer1": "0"}, [64], 8)
    model = detection.FasterRCNN(
        backbone,
        num_classes=3,
        min_size=64,
        max_size=128,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((16,), (32,)), ((1.0,),) * 2),
        rpn_post_nms_top_n_test=20,
    )
    pictures = [list(torch.rand(2, 3, 64, 64)) for _ in range(3)]
    model = as_if_trained(model, pictures[0])
    with warnings.catch_warnings(action="ignore", category=qfx.Warning):
        quantized = qfx.quantize(model, [(x,) for x in pictures], partial=True)
    assert set(quantized.parts) == {
        *("backbone", "rpn.head", "roi_heads.box_head", "roi_heads.box_predictor")
    }
    lowered = qfx.lower(quantized, strict=True)
    assert qfx.inspect(lowered).executed_int8_share > 0.95
    other = [torch.rand(3, 64, 100)]
    [expected], [found] = model(other), lowered(other)
    overlaps = models.detection.roi_heads.box_ops.box_iou(expected["boxes"], found["boxes"])
    assert overlaps.amax(1).median() > 0.95
