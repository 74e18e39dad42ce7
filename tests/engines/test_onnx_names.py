"""The names in an exported file, as ONNX Runtime shows them."""

import collections

import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

import qfx

Pair = collections.namedtuple("Pair", "low high")


def check(graph, path, inputs, outputs):
    qfx.export(graph, path, verify=False)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    assert [x.name for x in session.get_inputs()] == list(inputs)
    assert [x.name for x in session.get_outputs()] == list(outputs)
    actual = session.run(list(outputs), {name: x.numpy() for name, x in inputs.items()})
    torch.testing.assert_close([torch.from_numpy(x) for x in actual], list(outputs.values()))


class Returns(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.pack = pack

    def forward(self, input, extra):
        return self.pack(input + extra["mask"], input * extra["mask"])


@pytest.mark.parametrize(
    ("pack", "names"),
    [
        (lambda a, b: (a, [b]), ["output_0", "output_1"]),
        (Pair, ["low", "high"]),
        (lambda a, b: {"input": a, "states": (b,)}, ["input_1", "states_0"]),
        (lambda a, b: ({"boxes": a}, b), ["output_0_boxes", "output_1"]),
    ],
)
def test_names_are_those_of_forward_also_after_loading(pack, names, tmp_path):
    x, mask = torch.randn(2, 2, 3)
    qfx.save(qfx.capture(Returns(pack), (x, {"mask": mask})), tmp_path / "m.qfx")
    outputs = dict(zip(names, (x + mask, x * mask), strict=True))
    inputs = {"input": x, "extra_mask": mask}
    check(qfx.load(tmp_path / "m.qfx"), tmp_path / "m.onnx", inputs, outputs)


def test_a_files_names_survive_even_if_an_inner_tensor_would_have_one(tmp_path):
    x, weight = torch.randn(4, 3), torch.randn(3, 3)
    ends = ["input.1", "/head/scores", "constant:0"]
    given, *made = (helper.make_tensor_value_info(name, 1, ["n", 3]) for name in ends)
    nodes = [
        helper.make_node("MatMul", [ends[0], "w"], ends[1:2]),
        helper.make_node("Relu", ends[1:2], ends[2:]),
    ]
    graph = helper.make_graph(
        nodes, "g", [given], made, [numpy_helper.from_array(weight.numpy(), "w")]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, tmp_path / "float.onnx")
    q = qfx.quantize(qfx.capture(tmp_path / "float.onnx", x), x, effort=0)
    qfx.save(q, tmp_path / "m.qfx")
    outputs = dict(zip(ends[1:], q(x), strict=True))
    check(qfx.load(tmp_path / "m.qfx"), tmp_path / "m.onnx", {ends[0]: x}, outputs)
