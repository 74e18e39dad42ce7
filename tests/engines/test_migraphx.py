import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchvision
from torch import nn

import qfx
from bench.coverage.zoo import as_if_trained
from qfx.engines.migraphx import engine as migraphx
from qfx.engines.migraphx.binding import Program, hip_runtimes
from qfx.engines.migraphx.runner import Runner
from qfx.engines.wrappers.bound import runner_of
from qfx.ir.numbers import qdq
from tests.engines.exact import without_float_error
from tests.engines.migraphx_library import needed, products
from tests.models import Function, images, residual, sqnr

pytestmark = needed
CPU = torch.device("cpu")
HAS_GPU = bool(torch.version.hip) and torch.cuda.is_available()


def lower(graph, **options):
    return qfx.lower(graph, engine="migraphx", strict=True, **{"target": "ref"} | options)


@functools.cache
def small():
    return qfx.quantize(residual(), images(), target="migraphx")


@functools.cache
def resnet(name):
    [x] = images(1, 16, 32)
    model = as_if_trained(torchvision.models.get_model(name), x)
    return qfx.quantize(model, x, target="migraphx", effort=0)


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_a_resnet_is_one_program_that_computes_its_graph(name):
    graph, [x] = without_float_error(resnet(name)), images(1, 1, 32)
    fast = lower(graph)
    assert (len(fast.plan.parts), fast.plan.in_pytorch) == (1, {})
    assert torch.equal(fast(x), graph(x))


def test_all_of_resnet50_becomes_int8_instructions():
    assert products(resnet("resnet50")) == {"quant_convolution": 53, "quant_dot": 1}


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_transformer_blocks_linear_layers_become_int8_instructions(precision):
    block = nn.TransformerEncoderLayer(64, 2, 256, batch_first=True)
    graph = qfx.quantize(block, torch.randn(4, 5, 64), target="migraphx")
    # The attention's two products stay in float, where MIGraphX fuses them with the softmax.
    assert products(graph, precision=precision) == {"quant_dot": 4, "dot": 2}


def test_the_backend_runs_new_batch_sizes_and_new_weights():
    graph = copy.deepcopy(small())
    fast = torch.compile(graph, backend="qfx_migraphx", options={"target": "ref", "strict": True})
    for batch in (2, 3, 4):
        [x] = images(1, batch)
        assert torch.equal(fast(x), lower(graph)(x))
    graph.load_state_dict(qfx.quantize(residual(), images(), target="migraphx").state_dict())
    assert sqnr(graph(x), fast(x)) > 50


@pytest.mark.skipif(HAS_GPU, reason="This machine has an AMD GPU.")
def test_without_a_gpu_it_warns_once_and_refuses_to_be_told_to_use_one():
    migraphx._warn_of_ref.cache_clear()
    with pytest.warns(qfx.Warning, match="checking results and not for speed") as caught:
        torch.compile(lambda x: x + 1, backend="qfx_migraphx")(torch.ones(2))
        qfx.lower(small())
    assert sum(warning.category is qfx.Warning for warning in caught) == 1
    for options in ({"target": "gpu"}, {"gpu": 0}):
        with pytest.raises(qfx.Error, match="sees no AMD GPU"):
            qfx.lower(small(), **options)


@pytest.mark.skipif(not HAS_GPU, reason="Needs an AMD GPU.")
def test_on_a_gpu_tensors_stay_there_and_follow_the_current_stream():
    fast, [x] = qfx.lower(small()), images(1)
    with torch.cuda.stream(torch.cuda.Stream()):
        result = fast(x.cuda())
        assert result.is_cuda
        assert sqnr(small()(x), result.cpu()) > 35


@pytest.mark.parametrize("options", [{"precision": "int4"}, {"target": "cpu"}])
def test_a_wrong_option_is_named(options):
    with pytest.raises(qfx.Error, match=f"migraphx's {next(iter(options))} is"):
        lower(small(), **options)


def test_results_are_the_callers_own_in_any_thread():
    fast, batches = lower(small()), images(8)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(fast, batches))
    assert all(sqnr(small()(x), y) > 50 for x, y in zip(batches, results, strict=True))


def test_output_parameters_are_bound_as_a_gpu_program_has_them():
    """`fill` writes into its second operand, as each GPU kernel writes into its last."""
    program = Program()
    x = program.add_parameter("x", [2, 3], torch.float32)
    direct, turned = (
        program.add("fill", [program.add_literal(torch.tensor(value)), buffer], {})
        for value, buffer in [
            (1.0, program.add_parameter("main:#output_1", [2, 3], torch.float32)),
            (2.0, program.add_parameter("main:#output_2", [3, 4], torch.float32)),
        ]
    )
    cut = program.add("slice", [turned], {"axes": [1], "starts": [1], "ends": [3]})
    views = [program.add("transpose", [y], {"permutation": [1, 0]}) for y in (cut, x)]
    program.add_return([direct, direct, *views])
    runner, x = Runner(program, ["x"], CPU), torch.randn(2, 3)
    assert [name for name, *_ in runner._outputs] == ["main:#output_1"]
    runner([x], outputs := [*torch.zeros(3, 2, 3), torch.zeros(3, 2)])
    torch.testing.assert_close(outputs, [*torch.ones(2, 2, 3), torch.full((2, 3), 2.0), x.T])


def test_the_cache_serves_the_same_program_and_no_other(tmp_path, monkeypatch):
    [x], compiled, compile = images(1), [], Program.compile
    monkeypatch.setattr(Program, "compile", lambda *args: compiled.append(compile(*args)))
    expected = lower(small(), cache_dir=tmp_path)(x)
    assert torch.equal(lower(small(), cache_dir=tmp_path)(x), expected)
    assert len(compiled) == 1
    [entry] = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert torch.equal(lower(small(), cache_dir=tmp_path)(x), expected)
    assert len(compiled) == 2
    lower(small(), cache_dir=tmp_path, precision="float16")(x)
    assert len(compiled) == 3


def test_the_cache_key_has_the_librarys_version():
    assert b"migraphx_version" in migraphx._platform(CPU)[0]


def test_export_writes_an_uncompiled_program_with_the_models_input_names(tmp_path):
    model, x = Function(lambda a, b, layer: layer(a) + b, nn.Linear(4, 4)), torch.randn(2, 3, 4)
    graph = qfx.quantize(model, [tuple(x)], target="migraphx")
    qfx.export(graph, path := tmp_path / "model.mxr")
    assert b"dequantizelinear" in path.read_bytes()
    assert b"ref::" not in path.read_bytes()
    program, names = Program(path), ["args_0_", "args_1_"]
    assert sorted(program.parameters()) == names
    program.compile("ref")
    Runner(program, names, CPU)(list(x), [result := torch.empty(3, 4)])
    torch.testing.assert_close(result, graph(*x))


def test_unfolded_graphs_have_the_form_that_torch_migraphx_converts():
    """It has converters for these four ops in int8, and reads a DQ's grid from the Q before it."""
    graph = qfx.quantize(residual(), images(), target="migraphx", fold_weights=False)
    nodes = [node for node in graph.graph.nodes if "quantized_decomposed" in str(node.target)]
    assert {node.target for node in nodes} == {qdq.Q, qdq.DQ, qdq.Q_PER_CHANNEL, qdq.DQ_PER_CHANNEL}
    for node in nodes:
        assert node.args[-1] == torch.int8
        assert qdq.is_quantize(node) or qdq.is_quantize(node.args[0])


def test_a_torchao_graph_of_the_form_that_mgxquantizer_makes_becomes_int8():
    """It quantizes only layers' operands, and leaves the weights' Qs and the in-place ops."""
    from torchao.quantization import pt2e
    from torchao.quantization.pt2e import quantize_pt2e, quantizer

    spec = functools.partial(quantizer.QuantizationSpec, torch.int8, quant_min=-128, quant_max=127)
    specs = [
        spec(pt2e.HistogramObserver, qscheme=torch.per_tensor_symmetric),
        spec(pt2e.PerChannelMinMaxObserver, qscheme=torch.per_channel_symmetric, ch_axis=0),
    ]

    class Operands(quantizer.Quantizer):
        def annotate(self, model):
            for op in (torch.ops.aten.conv2d.default, torch.ops.aten.linear.default):
                for node in model.graph.find_nodes(op="call_function", target=op):
                    node.meta["quantization_annotation"] = quantizer.QuantizationAnnotation(
                        dict(zip(node.args, specs, strict=False)), _annotated=True
                    )
            return model

        def validate(self, model):
            pass

    [x] = images(1)
    prepared = quantize_pt2e.prepare_pt2e(
        torch.export.export(residual(), (x,)).module(), Operands()
    )
    prepared(x)
    graph = quantize_pt2e.convert_pt2e(prepared, fold_quantize=False)
    assert products(graph) == {"quant_convolution": 2, "quant_dot": 1}
    fast = torch.compile(graph, backend="qfx_migraphx", options={"target": "ref", "strict": True})
    with torch.no_grad():
        assert sqnr(graph(x), fast(x)) > 50


@torch.no_grad()
def test_a_bfloat16_graph_is_computed_in_bfloat16(tmp_path):
    model, x = nn.Linear(8, 4).bfloat16(), torch.randn(3, 8).bfloat16()
    fast = lower(qfx.capture(model, x))
    assert sqnr(model(x), fast(x)) > 35
    assert runner_of(fast.plan.parts[0].program).program.result_layouts()[0][2] == torch.bfloat16


def test_two_hip_runtimes_in_one_process_are_found():
    paths = ["/a/torch/lib/libamdhip64.so", "/opt/rocm/lib/libamdhip64.so.7.2.1", "/lib/libc.so.6"]
    maps = "\n".join(f"7f00-7f10 r-xp 0 08:01 12   {path}" for path in paths * 2)
    assert hip_runtimes(maps) == paths[:2]
