"""NVFP4 and MXFP4, against the rounding of torchao and of compressed-tensors."""

import dataclasses

import pytest
import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme, quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torch import nn
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

import qfx
from qfx.ir.numbers import float4
from qfx.ir.numbers.layers import known_value
from tests.models import sqnr

pytestmark = pytest.mark.usefixtures("no_gradients")
TARGETS = ["nvfp4", "mxfp4"]


def spread(*shape):
    return torch.randn(shape) * torch.randn(shape[0], 1).exp()


def plainly_rounded(name, layer):
    target = qfx.get_target(name)
    target = dataclasses.replace(
        target, weight=dataclasses.replace(target.weight, observer="minmax")
    )
    graph = qfx.quantize(layer, torch.randn(4, layer.in_features), target=target, effort=0)
    return graph.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)[0].args[
        1
    ]


@pytest.mark.parametrize("name", TARGETS)
def test_a_weight_has_the_bits_that_both_libraries_give_it(name):
    (layer := nn.Linear(128, 40)).weight.data = weight = spread(40, 128)
    arguments = preset_name_to_scheme(name, []).weights
    peaks = weight.unflatten(1, (-1, arguments.group_size)).abs().amax(2)
    whole = generate_gparam(-peaks.max(), peaks.max()) if name == "nvfp4" else None
    scale, _ = calculate_qparams(-peaks, peaks, arguments, whole)
    ours = plainly_rounded(name, layer)
    bits = known_value(ours.args[0])
    assert bits.equal(pack_fp4_to_uint8(quantize(weight, scale, None, arguments, None, whole)))
    assert known_value(ours).equal(fake_quantize(weight, scale, None, arguments, whole))
    if name == "nvfp4":
        theirs = NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=1 / whole[0])
        assert known_value(ours.args[1]).float().equal(theirs.scale.float().view(40, -1))
    else:
        theirs = MXTensor.to_mx(weight, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.EVEN)
    assert bits.equal(theirs.qdata.view(torch.uint8))


def test_ties_go_to_the_even_value_and_the_rest_saturates():
    x = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 5.01, 99.0])
    for sign in (1, -1):
        assert float4.VALUES.round(sign * x).tolist() == [
            sign * y for y in (0, 1, 1, 2, 2, 4, 4, 6, 6)
        ]


def model():
    return nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 24), nn.Linear(24, 8)).eval()


@pytest.mark.parametrize("name", TARGETS)
def test_it_is_saved_small_and_exported_and_reported(name, tmp_path):
    graph, x = qfx.quantize(net := model(), torch.randn(256, 64), target=name), torch.randn(9, 64)
    layers = [y for y in qfx.inspect(graph).layers if y.op == "linear"]
    assert [y.precision for y in layers] == ["float4", "float4", "float"]
    assert "does not divide into blocks" in layers[2].reason
    assert 12 < sqnr(net(x), graph(x)) < 35
    assert qfx.inspect(graph).size < 0.2 * sum(y.nbytes for y in net.parameters())
    qfx.save(graph, tmp_path / "a.qfx")
    assert qfx.load(tmp_path / "a.qfx")(x).equal(graph(x))
    qfx.export(graph, tmp_path / "a.onnx")
    qfx.export(graph, tmp_path / "a.pt2")
    assert torch.export.load(tmp_path / "a.pt2").module()(x).equal(graph(x))


@pytest.mark.parametrize("engine", ["openvino", "onnxruntime", "triton"])
@pytest.mark.parametrize("name", TARGETS)
def test_an_engine_without_a_kernel_says_so_and_rounds_alike(name, engine):
    graph, x = qfx.quantize(model(), torch.randn(256, 64), target=name), torch.randn(9, 64)
    with pytest.warns(qfx.Warning, match="kernel for (a weight in float4|FP4)") as said:
        options = {"precision": "float32"} if engine == "triton" else {}
        result = qfx.lower(graph, engine=engine, strict=True, **options)(x)
    assert len(said) == 1 and sqnr(graph(x), result) > 90


def test_fp4_needs_one_of_its_two_block_sizes():
    with pytest.raises(qfx.Error, match="16 for NVFP4, or of 32 for MXFP4"):
        qfx.Spec(dtype=torch.float4_e2m1fn_x2, block_size=64)
