"""Weights-only targets, FP8, embeddings and mixed precision, from `quantize` to each engine."""

import copy
import dataclasses
import subprocess
import sys

import onnx
import pytest
import torch
from torch import nn

import qfx
from qfx import testing as T
from qfx.converters import build
from qfx.engines.migraphx.engine import MIGraphX
from qfx.ir.numbers.formats import FLOAT8
from tests.engines import migraphx_library, tensorrt_engines, tensorrt_interpreter
from tests.models import Function, images, residual, sqnr

W4, W8 = qfx.get_target("cpu-w4"), qfx.get_target("cpu-w8")
CPU_ENGINES = ["openvino", "onnxruntime"]


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


class Language(nn.Module):
    def __init__(self, tied=True):
        super().__init__()
        self.table, self.up = nn.Embedding(301, 128), nn.Linear(128, 192)
        self.down = nn.Parameter(torch.randn(192, 128) / 14)
        self.head = nn.Linear(128, 301, bias=False)
        self.head.weight = self.table.weight if tied else self.head.weight

    def forward(self, tokens):
        return self.head(self.up(self.table(tokens)).relu() @ self.down)


def tokens():
    return torch.randint(301, (4, 9))


def perceptron():
    return nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 64)).eval()


def precisions(graph):
    report = qfx.inspect(graph)
    return {layer.name: layer.precision for layer in (*report.layers, *report.tables)}


@pytest.mark.parametrize(
    ("target", "least", "bits"),
    [
        ("cpu-w8", 42, 8.7),
        ("cpu-w4", 19, 4.6),
        ("migraphx-w4", 19, 4.6),
        ("tensorrt-w4", 19, 4.6),
        ("migraphx-fp8", 23, 8.6),
        ("tensorrt-fp8", 23, 8.6),
    ],
)
def test_a_preset_is_as_small_and_as_close_as_its_bits_allow(target, least, bits, tmp_path):
    model, x = perceptron(), torch.randn(16, 128)
    q = qfx.quantize(model, x, target=target)
    assert sqnr(model(x), q(x)) > least
    qfx.save(q, tmp_path / "q.qfx")
    size = sum(p.numel() for p in model.parameters()) * bits / 8
    assert qfx.inspect(q).size < size
    assert (tmp_path / "q.qfx").stat().st_size < size + 6000
    assert torch.equal(qfx.load(tmp_path / "q.qfx")(x), q(x))


@pytest.mark.parametrize("target", ["cpu-w4", "tensorrt-fp8"])
def test_half_converts_neither_weights_nor_scales(target, tmp_path):
    model, x = perceptron(), torch.randn(16, 128)
    q = qfx.quantize(model, x, target=target)
    qfx.save(q, tmp_path / "q.qfx")
    for graph in (copy.deepcopy(q), qfx.load(tmp_path / "q.qfx")):
        before = dict(graph.named_buffers())
        half = graph.half()
        assert half(x.half()).dtype == torch.float16
        assert sqnr(q(x), half(x.half()).float()) > 30
        assert all(half.get_buffer(name).dtype == old.dtype for name, old in before.items())


def test_a_state_dict_moves_between_graphs_of_one_format_only():
    x = torch.randn(16, 128)
    a, b = (qfx.quantize(perceptron(), x, target="tensorrt-fp8") for _ in range(2))
    b.load_state_dict(a.state_dict())
    assert torch.equal(a(x), b(x))
    with pytest.raises(qfx.Error, match="quantized in the same way"):
        b.load_state_dict(qfx.quantize(perceptron(), x, target="tensorrt").state_dict())


def test_a_search_beats_the_extremes():
    layer, x = nn.Linear(256, 64), torch.randn(8, 256)
    nn.init.normal_(layer.weight)
    plain = dataclasses.replace(W4, weight=dataclasses.replace(W4.weight, observer="minmax"))
    eye = torch.eye(256)
    searched, extremes = (
        sqnr(layer(eye), qfx.quantize(layer, x, target=target, effort=0)(eye))
        for target in (W4, plain)
    )
    assert searched > extremes + 0.3


def uneven():
    """A layer whose columns differ in size, and a source of its uneven, correlated inputs."""
    layer, mixing = nn.Linear(128, 64, bias=False), torch.randn(24, 128)
    layer.weight.mul_(torch.randn(128).exp())
    sizes = torch.randn(128).exp()
    return layer, lambda: (torch.randn(256, 24) @ mixing + torch.randn(256, 128)) * sizes


def test_scaling_and_compensated_rounding_each_gain_on_new_data():
    layer, draw = uneven()
    data, new = draw()[None], draw()[None]

    def without(*left_out):
        def edit(steps):
            return [step for step in steps if not isinstance(step, left_out)]

        return sqnr(layer(new), qfx.quantize(layer, data, target=W4, passes=edit)(new))

    scaling, rounding = qfx.passes.SmoothQuant, qfx.passes.RoundWeights
    assert without(rounding) > without(scaling, rounding) + 3
    assert without() > max(without(scaling), without(rounding)) + 2


def test_one_example_is_enough_and_its_values_do_not_matter():
    layer, draw = uneven()
    a, b = (qfx.quantize(layer, x, target=W4) for x in (torch.zeros(1, 128), torch.randn(1, 128)))
    new = draw()
    assert torch.equal(a(new), b(new))
    assert sqnr(layer(new), a(new)) > sqnr(
        layer(new), qfx.quantize(layer, new, target=W4, effort=0)(new)
    )


def test_rounding_gives_the_same_weights_whether_or_not_they_are_folded():
    layer, draw = uneven()
    x = draw()[None]
    a, b = (qfx.quantize(layer, x, target=W4, fold_weights=fold) for fold in (True, False))
    assert torch.equal(a(x), b(x))


def test_a_width_that_does_not_divide_gets_smaller_blocks_or_more_bits_and_says_so():
    model = nn.Sequential(nn.Linear(128, 96), nn.Linear(96, 70), nn.Linear(70, 8))
    report = qfx.inspect(qfx.quantize(model, torch.randn(2, 128), target=W4))
    why = "its width does not divide into blocks of 64, so it has "
    assert [(layer.precision, layer.reason) for layer in report.layers] == [
        ("int4 weights", None),
        ("int4 weights", why + "blocks of 32"),
        ("int8 weights", why + "8 bits"),
    ]
    assert why + "8 bits" in str(report)


@pytest.mark.parametrize("target", ["cpu", "cpu-dynamic", "cpu-w8", "cpu-w4"])
def test_a_table_has_8_bits_and_a_tied_one_is_stored_once(target):
    for tied in (True, False):
        model, x = Language(tied), tokens()
        q = qfx.quantize(model, x, target=target)
        tables = [t for t in q.state_dict().values() if t.ndim == 2 and len(t) == 301]
        assert [t.itemsize for t in tables if t.shape[1] > 2] == [1] * (2 - tied)
        assert precisions(q)["table"] == "int8"
        assert sqnr(model(x), q(x)) > (15 if target == "cpu-w4" else 30)


def test_a_product_by_a_tables_transpose_is_a_tied_layer_too():
    model = Function(lambda x, table: table(x).tanh() @ table.weight.T + 1, nn.Embedding(301, 64))
    q = qfx.quantize(model, x := tokens(), target=W8)
    assert qfx.inspect(q).size < 1.2 * 301 * 64
    assert sqnr(model(x), q(x)) > 38


def test_a_product_by_a_matrix_gains_from_recovery_as_a_linear_layer_does():
    layer, draw = uneven()
    product, x = Function(lambda x, layer: x @ layer.weight.T, layer), draw()[None]
    for target in ("cpu", W4):
        assert torch.equal(*(qfx.quantize(m, x, target=target)(x) for m in (layer, product)))


def test_a_table_that_a_float_layer_reads_is_not_stored_twice():
    q = qfx.quantize(Language(), tokens(), target=W8, exclude="head")
    [table] = qfx.inspect(q).tables
    assert (table.precision, table.reason) == ("float", "'head' (linear) reads its table in float")
    assert table.reason in str(qfx.inspect(q))


def test_the_later_override_wins_and_exclude_wins_over_all():
    model = nn.Sequential(nn.Sequential(*(nn.Linear(64, 64) for _ in range(4))), nn.Linear(64, 8))
    overrides = {"0": None, "0.[1-3]": "cpu-w8", "0.2": "cpu-vnni", "0.3": "tensorrt-fp8"}
    x = torch.randn(32, 64)
    q = qfx.quantize(model, x, target=W4, overrides=overrides, exclude="0.3")
    assert list(precisions(q).values()) == [
        "float",
        "int8 weights",
        "int8",
        "float",
        "int4 weights",
    ]
    assert qfx.inspect(q).layers[0].reason == "`overrides` keeps '0' in float"
    assert sqnr(model(x), q(x)) > 19
    prepared = qfx.prepare(qfx.capture(model, x), target=W4, overrides={nn.Linear: W8, "1": W4})
    assert qfx.inspect(qfx.convert(prepared)).shares.keys() == {"int8 weights", "int4 weights"}


@pytest.mark.parametrize(
    ("target", "overrides", "message"),
    [
        (W4, {"haed": None}, "`overrides` pattern 'haed' matches nothing.*Did you mean 'head'"),
        (W4, {nn.Conv1d: None}, "`overrides` pattern .*Conv1d.* matches nothing"),
        (W4, {"head": "w8"}, "There is no target 'w8'"),
        (W4, ["head"], "`overrides` is a dict"),
        ("ryzenai", {"head": W8}, "cannot be mixed"),
    ],
)
def test_a_wrong_override_is_an_error(target, overrides, message):
    with pytest.raises(qfx.Error, match=message):
        qfx.quantize(Language(), tokens(), target=target, overrides=overrides)


def test_a_budget_widens_layers_before_it_gives_them_up():
    model = Function(
        lambda x, a, b, c: 30 * a(x) + b(x) + c(x) / 30, *(nn.Linear(64, 32) for _ in "abc")
    )
    data = [torch.randn(16, 64) for _ in range(4)]

    def meeting(least):
        q = qfx.quantize(model, data, target=W4, budget=qfx.Budget(sqnr=least), effort=0)
        assert sqnr(model(data[3]), q(data[3])) >= least
        return qfx.inspect(q).layers

    first, *others = meeting(40)
    assert (first.precision, first.reason) == (
        "int8 weights",
        "the accuracy budget needs it in 8 bits",
    )
    assert [x.precision for x in others] == ["int4 weights"] * 2
    assert [x.precision for x in meeting(70)][:2] == ["float", "int8 weights"]


@pytest.mark.parametrize("engine", CPU_ENGINES)
@pytest.mark.parametrize("target", ["cpu-w8", "cpu-w4", "tensorrt-w4"])
def test_the_cpu_engines_keep_weights_compressed(target, engine):
    q, x = qfx.quantize(Language(), tokens(), target=target), tokens()
    lowered = qfx.lower(q, engine=engine, strict=True, verify=False)
    assert sqnr(q(x), lowered(x)) > 100
    assert qfx.inspect(lowered).executed_compressed_share == 1


@pytest.mark.parametrize("engine", CPU_ENGINES)
def test_a_cpu_engine_says_what_it_has_no_kernel_for(engine):
    model, data = residual(), images()
    for target, why in [(W8, "not a matrix"), ("tensorrt-fp8", "no FP8 kernels")]:
        q = qfx.quantize(model, data, target=target)
        with pytest.warns(qfx.Warning, match=why):
            lowered = qfx.lower(q, engine=engine, strict=True, verify=False)
        assert sqnr(q(data[0]), lowered(data[0])) > sqnr(model(data[0]), q(data[0])) + 15
        assert why in qfx.inspect(lowered).layers[0].reason


@pytest.mark.filterwarnings("ignore:.*no FP8 kernels")
@pytest.mark.parametrize("engine", CPU_ENGINES)
@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_rounding_to_fp8_by_arithmetic_is_exact_at_every_value_and_tie(dtype, engine):
    values = torch.arange(256).to(torch.uint8).view(dtype).float()
    values = values[values.isfinite()].unique()
    x = torch.cat([values, (values[1:] + values[:-1]) / 2, values * 1.01, values * 0.99])[:, None]
    target = qfx.Target(name="fp8", activation=qfx.Spec(dtype=dtype), weight=qfx.Spec(dtype=dtype))
    layer = nn.Linear(1, 2, bias=False)
    nn.init.constant_(layer.weight, values.max())
    q = qfx.quantize(layer, values[:, None], target=target, effort=0)
    assert torch.equal(qfx.lower(q, engine=engine, strict=True, verify=False)(x), q(x))


@migraphx_library.needed
@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_migraphx_makes_fp8_products(dtype):
    preset, model, data = qfx.get_target("migraphx-fp8"), residual(), images()
    specs = {"activation": qfx.Spec(dtype=dtype), "weight": qfx.Spec(dtype=dtype, axis=0)}
    q = qfx.quantize(model, data, target=dataclasses.replace(preset, **specs))
    products = migraphx_library.products(q)
    assert products.keys() == {"quant_convolution", "quant_dot"}
    assert sum(products.values()) == len(qfx.inspect(q).layers)
    T.assert_engine_agrees(q, data[:1], engine=migraphx_library.AsForGpu(target="ref"), strict=True)


@migraphx_library.needed
@pytest.mark.parametrize("target", ["migraphx-w4", "tensorrt-w4"])
def test_migraphx_keeps_4_bits_packed_through_its_passes(target):
    x = torch.randn(3, 128)
    q = qfx.quantize(perceptron(), x, target=target)
    [part] = qfx.lower(q, engine="migraphx", target="ref", strict=True).plan.parts
    _, names = migraphx_library.simplified(build(part.graph, MIGraphX().builder()), optimize=True)
    assert names["unpack_int4"] == names["dot"] == 2
    assert sqnr(q(x), qfx.lower(q, engine=migraphx_library.AsForGpu(target="ref"))(x)) > 100


@tensorrt_engines.needs_tensorrt
@tensorrt_engines.on_both
@pytest.mark.parametrize(("target", "kind"), [("tensorrt-fp8", "FP8"), ("tensorrt-w4", "INT4")])
def test_tensorrt_builds_an_engine_from_weights_in_its_own_type(target, kind, engine):
    model, x = Language(tied=False), tokens()
    q = qfx.quantize(model, x, target=target)
    tensorrt_engines.assert_agrees(qfx.lower(q, engine=engine(), strict=True), q, model, x)
    layers = tensorrt_interpreter.layers(tensorrt_engines.network_of(q))
    types = [layer.get_output(0).dtype.name for what, layer in layers if what == "CONSTANT"]
    assert types.count(kind) == 3


@pytest.mark.parametrize(
    ("target", "kind", "count"),
    [("cpu-w4", "UINT4", 2), ("tensorrt-w4", "INT4", 2), ("migraphx-fp8", "FLOAT8E4M3FN", 3)],
)
def test_an_onnx_file_has_the_standard_types_and_a_tied_table_once(target, kind, count, tmp_path):
    qfx.export(qfx.quantize(Language(), tokens(), target=target), path := tmp_path / "q.onnx")
    onnx.checker.check_model(model := onnx.load(path), full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    large = [x for x in model.graph.initializer if len(x.raw_data) > 4096]
    assert [onnx.TensorProto.DataType.Name(x.data_type) for x in large].count(kind) == count
    assert len(large) == count + 1


def test_a_program_in_these_formats_loads_without_qfx(tmp_path):
    x = tokens()
    q = qfx.quantize(Language(), x, target=W4, overrides={"up": "tensorrt-fp8"})
    qfx.export(q, tmp_path / "q.pt2")
    torch.save((x, q(x)), tmp_path / "pair")
    code = (
        "import sys, torch, torch.ao.quantization.fx._decomposed; x, y = torch.load('pair');"
        "assert torch.equal(torch.export.load('q.pt2').module()(x), y) and 'qfx' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_torchaos_blocks_become_packed_weights():
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

    model, x = perceptron(), torch.randn(4, 128)
    quantize_(model, IntxWeightOnlyConfig(torch.int4, PerGroup(32)))
    lowered = qfx.lower(torch.export.export(model, (x,)), strict=True)
    report = qfx.inspect(lowered)
    assert sqnr(model(x), lowered(x)) > 100
    assert (report.shares, report.executed_compressed_share) == ({"int4 weights": 1}, 1)


@pytest.mark.filterwarnings("ignore:.*no FP8 kernels")
def test_torchaos_fp8_ops_are_read_and_pytorchs_are_refused():
    import torchao.quantization  # noqa: F401

    ops, scale, x = torch.ops.torchao, torch.tensor(0.01), torch.randn(4, 8)

    def theirs(x):
        rounded = ops.quantize_affine_float8_non_decomposed(x, scale)
        return ops.dequantize_affine_float8_non_decomposed(rounded, scale)

    def wrong(x):
        ops, options = torch.ops.quantized_decomposed, (0.01, 0, -448, 448, torch.float8_e4m3fn)
        return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *options), *options)

    model = Function(lambda x, layer: theirs(x) @ theirs(layer.weight), nn.Linear(4, 8))
    graph = qfx.lower(torch.export.export(model, (x,)), strict=True)
    assert sqnr(model(x), graph(x)) > 100
    assert qfx.inspect(graph.graph).shares == {"float8": 1}
    with pytest.raises(qfx.Error, match=r"PyTorch's op, which is wrong for torch\.float8_e4m3fn"):
        qfx.lower(torch.export.export(Function(wrong), (x,)))
