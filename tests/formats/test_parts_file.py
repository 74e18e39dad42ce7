"""Saving a model that was quantized in parts."""

import copy

import pytest
import torch
from torch import nn

import qfx


class Detector(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, width), nn.ReLU())
        self.head = nn.Linear(width, 4)
        self.anchors = nn.Parameter(torch.randn(4))

    def forward(self, x):
        boxes = self.head(self.body(x)) + self.anchors
        return boxes[: int(boxes.detach().numpy().argmax()) % 5 + 1]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    model, x, path = Detector(), torch.randn(16, 4), tmp_path_factory.mktemp("parts") / "m.qfx"
    q = qfx.quantize(model, x, partial=True, effort=0)
    qfx.save(q, path)
    return model, x, q, path


def test_parts_load_onto_a_float_copy(saved):
    model, x, q, path = saved
    fresh = copy.deepcopy(model)
    loaded = qfx.load(path, fresh)
    assert torch.equal(loaded(x), q(x))
    assert torch.equal(fresh(x), model(x))
    assert qfx.inspect(loaded).to_dict() == qfx.inspect(q).to_dict()


def test_the_file_holds_the_float_weights_around_the_parts(saved):
    _, x, q, path = saved
    torch.manual_seed(1)
    with pytest.warns(qfx.Warning, match="not those of the model that was saved"):
        loaded = qfx.load(path, other := Detector())
    assert torch.equal(loaded(x), q(x))
    assert any(x.isnan().all() for x in loaded.model.parameters())
    assert not any(x.isnan().any() for x in other.parameters())


def test_lowered_parts_save_their_graphs(saved, tmp_path):
    model, x, q, _ = saved
    qfx.save(qfx.lower(q, engine="onnxruntime"), tmp_path / "m.qfx")
    assert torch.equal(qfx.load(tmp_path / "m.qfx", model)(x), q(x))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (None, r"qfx.load\(path, model\)"),
        (Detector(6), r"'body.0.weight' has shape \(6, 4\), not \(8, 4\)"),
        (nn.Linear(4, 4), "'anchors' is missing"),
        (Detector, "must be a Python torch.nn.Module"),
    ],
)
def test_parts_need_their_own_model(saved, model, message):
    with pytest.raises(qfx.Error, match=message):
        qfx.load(saved[3], model)
