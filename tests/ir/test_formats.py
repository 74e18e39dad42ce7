"""Each format's Q and DQ beside ONNX's reference evaluator and torchao's primitives."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from torchao.quantization import quant_primitives as torchao

import qfx
from qfx.ir.numbers.formats import FLOAT8, format_of
from qfx.ir.numbers.grid import Grid
from qfx.observers import make_observer
from tests.testing.profile import examples

ONNX = {
    torch.int4: TensorProto.INT4,
    torch.uint4: TensorProto.UINT4,
    torch.int8: TensorProto.INT8,
    torch.uint8: TensorProto.UINT8,
    torch.float8_e4m3fn: TensorProto.FLOAT8E4M3FN,
    torch.float8_e4m3fnuz: TensorProto.FLOAT8E4M3FNUZ,
    torch.float8_e5m2: TensorProto.FLOAT8E5M2,
}


def all_values(dtype):
    if dtype not in FLOAT8:
        return torch.arange(format_of(dtype).min, format_of(dtype).max + 1.0)
    values = torch.arange(256).to(torch.uint8).view(dtype).float()
    return values[values.isfinite()].unique()


@st.composite
def tensors(draw, dtype, whole_blocks=False, powers_of_two=False):
    """A grid, and values on it, halfway between its values, anywhere, and far beyond its ends."""
    number, torch_seed = format_of(dtype), draw(st.integers(0, 2**16))
    torch.manual_seed(torch_seed)
    shape = draw(st.lists(st.integers(2, 7), min_size=2, max_size=3))
    block = draw(st.sampled_from([2, 3, 4] + [None] * (number.packed or not number.integer)))
    axis = draw(st.sampled_from([*range(len(shape))] + [None] * (block is None)))
    sizes = [] if axis is None else [shape[axis]]
    if block:
        shape[axis] *= block if whole_blocks else 1
        sizes = [-(-n // block) if i == axis else n for i, n in enumerate(shape)]
    scale = 2.0 ** torch.randint(-8, 4, sizes)
    scale = scale if powers_of_two or draw(st.booleans()) else scale * (1 + torch.rand(sizes))
    shifted = number.integer and draw(st.booleans())
    zero_point = torch.randint(number.min, number.max + 1, sizes) * shifted
    grid, values = (
        Grid(scale, zero_point, axis, number.min, number.max, dtype, block),
        all_values(dtype),
    )
    at = torch.randint(len(values) - 1, shape)
    shares = torch.tensor([0, 0.5, 0.5, 0.3, 0.7])[torch.randint(5, shape)]
    steps = values[at].lerp(values[at + 1], shares) * torch.where(torch.rand(shape) < 0.1, 300, 1)
    return grid, (steps - grid.over(shape)[1]) * grid.over(shape)[0]


def by_onnx(grid, x):
    kind, layout = ONNX[grid.dtype], {"axis": grid.axis, "block_size": grid.block}
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["q"], **layout),
        helper.make_node("DequantizeLinear", ["q", "scale", "zero"], ["y"], **layout),
    ]
    constants = [
        numpy_helper.from_array(grid.scale.numpy(), "scale"),
        helper.make_tensor("zero", kind, grid.scale.shape, grid.zero_point.flatten().tolist()),
    ]
    ends = [[helper.make_empty_tensor_value_info(n) for n in names] for names in ("x", "qy")]
    graph = helper.make_graph(nodes, "pair", *ends, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
    return ReferenceEvaluator(model).run(None, {"x": x.numpy()})


@pytest.mark.parametrize("dtype", ONNX, ids=str)
@examples(40)
@given(data=st.data())
def test_a_format_equals_onnx_bit_for_bit_and_is_stored_as_onnx_stores_it(dtype, data):
    grid, x = data.draw(tensors(dtype))
    theirs, reals = by_onnx(grid, x)
    ours = grid.quantize(x)
    stored = grid.format.pack(ours)
    assert stored.view(torch.uint8).numpy().tobytes() == numpy_helper.from_array(theirs).raw_data
    assert torch.equal(grid.format.unpack(stored, x.shape).float(), ours.float())
    assert np.array_equal(grid.dequantize(ours).numpy(), reals)
    assert np.array_equal(grid.fake_quantize(x).numpy(), reals)


@pytest.mark.parametrize("dtype", ONNX, ids=str)
@examples(30)
@given(data=st.data())
def test_a_format_equals_torchao_bit_for_bit(dtype, data):
    """For integers torchao multiplies by 1 / scale, which is ONNX's division at powers of two."""
    integer = dtype not in FLOAT8
    grid, x = data.draw(tensors(dtype, whole_blocks=True, powers_of_two=integer))
    scale, zero_point = grid.scale, grid.zero_point
    if not grid.block:
        scale, zero_point = (p[(None,) * (x.ndim - p.ndim)] for p in grid.over(x.shape))
    if integer:
        blocks = [n // m for n, m in zip(x.shape, scale.shape, strict=True)]
        options = blocks, scale, zero_point, grid.format.storage, grid.qmin, grid.qmax
        theirs = torchao.quantize_affine(x, *options)
        reals = torchao.dequantize_affine(theirs, *options)
    else:
        theirs = torchao._quantize_affine_float8(x, scale, dtype)
        reals = torchao._dequantize_affine_float8(theirs, scale)
    assert torch.equal(grid.quantize(x).view(torch.uint8), theirs.contiguous().view(torch.uint8))
    assert torch.equal(grid.dequantize(theirs), reals)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": torch.int3}, "must be one of"),
        ({"block_size": 0}, "block_size is an int from 2 up"),
        ({"block_size": 64.0}, "block_size is an int from 2 up"),
        ({"dtype": torch.int4, "bounds": (-9, 7)}, "must rise and fit"),
        ({"dtype": torch.float8_e5m2, "bounds": (-7, 7)}, "uses its whole range"),
        ({"dtype": torch.float8_e5m2, "dynamic": True}, "A dynamic Spec"),
    ],
)
def test_a_spec_that_makes_no_sense_is_an_error(options, message):
    with pytest.raises(qfx.Error, match=message):
        qfx.Spec(**options)


@pytest.mark.parametrize(
    "spec", [{}, {"axis": 0}, {"axis": 1}, {"dtype": torch.uint4, "block_size": 16}]
)
def test_a_large_weight_is_quantized_in_pieces_to_the_same_values(spec):
    x, observer = torch.randn(2500, 512), make_observer(qfx.Spec(**spec))
    observer.observe_once(x)
    grid = observer.grid()
    assert torch.equal(grid.quantize(x), grid.ops[0](x, *grid.arguments()))


def test_activations_have_no_blocks():
    with pytest.raises(qfx.Error, match="Only a target's weights and embeddings"):
        qfx.Target(name="x", activation=qfx.Spec(block_size=8), weight=qfx.Spec())
