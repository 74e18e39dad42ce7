"""Exported programs, as the model to quantize and as the result."""

import collections
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.export import Dim

import qfx
from qfx.report.noise import Noise


class Dense(nn.Linear):
    pass


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
        self.blocks = nn.ModuleList([nn.Conv2d(8, 8, 1)])
        self.drop, self.mix, self.head = nn.Dropout(), nn.Linear(8, 8, bias=False), Dense(8, 4)

    def forward(self, image, *, shift):
        x = self.blocks[0](self.stem(image)).mean((2, 3))
        return {"scores": self.head(self.drop(self.mix(x).relu())), "features": x + shift}


def batch(size=4, width=10):
    return {"image": torch.randn(size, 3, 10, width), "shift": torch.randn(size, 8)}


AXES = {"image": {0: Dim.DYNAMIC, 3: Dim.DYNAMIC}, "shift": {0: Dim.DYNAMIC}}


def exported(model):
    example = batch()
    return torch.export.export(model, (example.pop("image"),), example, dynamic_shapes=AXES)


def float_layers(graph):
    layers = qfx.inspect(graph).layers
    return sorted(x.name for x in layers if x.multiply_adds and x.reason)


@pytest.fixture(scope="module")
def case():
    torch.manual_seed(0)
    model, data = Net().eval(), [batch()]
    return model, data, qfx.quantize(model, data, effort=0, dynamic_shapes=AXES)


@pytest.mark.parametrize(("core", "file"), [(False, False), (True, False), (True, True)])
def test_a_program_is_quantized_as_its_module_is(case, core, file, tmp_path):
    model, data, q = case
    program = exported(model).run_decompositions() if core else exported(model)
    if file:
        torch.export.save(program, tmp_path / "m.pt2")
        program = tmp_path / "m.pt2"
    other = batch(3, 14)
    actual = qfx.quantize(program, data, effort=0)(**other)
    assert list(actual) == ["scores", "features"]
    assert Noise().add(q(**other).values(), actual.values()).sqnr > 60
    kept = qfx.quantize(program, data, effort=0, exclude=["blocks", nn.Linear])
    assert file or qfx.compare(program, kept, data).sqnr > 25
    assert float_layers(kept) == ["blocks.0", "head", "mix"]


def test_core_atens_norms_and_pools_run_on_an_engine(tmp_path):
    layers = [nn.Conv2d(3, 4, 1), nn.GroupNorm(2, 4), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.LayerNorm(16), nn.Softmax(1))
    x = torch.randn(2, 3, 8, 8)
    program = torch.export.export(model, (x,)).run_decompositions()
    torch.export.save(program, tmp_path / "m.pt2")
    fast = qfx.lower(qfx.capture(tmp_path / "m.pt2", x), engine="onnxruntime", strict=True)
    torch.testing.assert_close(fast(x), model(x))


class Branches(nn.Linear):
    def forward(self, x, y):
        z = super().forward(x.reshape(x.shape[0] * x.shape[1], 4))
        return z + y.sum() if x.shape[1] % 2 == 0 else z


@pytest.mark.parametrize("file", [False, True])
def test_a_programs_constraints_on_sizes_are_kept(file, tmp_path):
    model, x, y = Branches(4, 4), torch.randn(2, 6, 4), torch.randn(5)
    axes = ({0: Dim.AUTO, 1: Dim.AUTO}, {0: Dim("n", min=4, max=9)})
    program = torch.export.export(model, (x, y), dynamic_shapes=axes)
    torch.export.save(program, tmp_path / "m.pt2")
    graph = qfx.capture(tmp_path / "m.pt2" if file else program, {"y": y, "x": x})
    torch.testing.assert_close(graph(x[:, :4], y[:4]), model(x[:, :4], y[:4]))
    for wrong in [(x[:, :5], y), (x, y[:3]), (x, y.repeat(2))]:
        with pytest.raises(qfx.Error, match="holds only where"):
            graph(*wrong)
    with pytest.raises(qfx.Error, match="does not fit the program"):
        qfx.quantize(program, [(x[:, :5], y)])


def test_a_program_in_training_mode_is_refused():
    with pytest.raises(qfx.Error, match=r"training mode, as 'stem\.1'"):
        qfx.capture(exported(Net()), batch())


def test_a_quantized_graph_exports_with_dynamic_shapes(case):
    q, other = case[2], batch(3, 14)
    actual = exported(q).module()(other["image"], shift=other["shift"])
    torch.testing.assert_close(actual, q(**other), rtol=0, atol=0)


class Difference(nn.Linear):
    def forward(self, a, unused=None, b=None):
        return super().forward(a - b)


@pytest.mark.parametrize("strict", [False, True])
def test_export_matches_keywords_by_name(strict, tmp_path):
    given = {"a": torch.randn(4, 4), "b": torch.randn(4, 4)}
    q, swapped = qfx.quantize(Difference(4, 4), given, effort=0), dict(reversed(given.items()))
    axes = {name: {0: Dim.DYNAMIC} for name in given}
    program = torch.export.export(q, (), swapped, dynamic_shapes=axes, strict=strict)
    torch.export.save(program, tmp_path / "q.pt2")
    fewer = {name: x[:3] for name, x in given.items()}
    assert torch.equal(program.module()(**fewer), q(**fewer))


def test_pytorch_loads_an_exported_file_without_qfx(case, tmp_path):
    q = case[2]
    qfx.export(q, tmp_path / "q.pt2")
    torch.save([(x, q(**x)) for x in (batch(1, 14), batch(5))], tmp_path / "cases.pt")
    code = """
import sys
sys.modules["qfx"] = None
import torch.ao.quantization.fx._decomposed
module = torch.export.load("q.pt2").module()
for x, expected in torch.load("cases.pt"):
    torch.testing.assert_close(module(x["image"], shift=x["shift"]), expected, rtol=0, atol=0)
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


Pair = collections.namedtuple("Pair", "low high")


class Paired(nn.Linear):
    def forward(self, xs, gain=2):
        y = super().forward(xs["a"] + xs["b"]) * gain
        return Pair(y, [y + 1, None])


def test_nested_arguments_and_results_go_through_a_file(tmp_path):
    model, xs = Paired(4, 4), {"a": torch.randn(1, 4), "b": torch.randn(1, 4)}
    qfx.export(qfx.capture(model, (xs, 3)), tmp_path / "m.pt2")
    xs = {name: torch.randn(3, 4) for name in xs}
    again = qfx.capture(tmp_path / "m.pt2", (xs, 3))
    torch.testing.assert_close(again(xs, 3), tuple(model(xs, 3)))
