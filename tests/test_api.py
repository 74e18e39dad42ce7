import copy
import dataclasses
import pickle
import sys

import pytest
import torch
from torch import nn

import qfx
from qfx import passes as P
from qfx.ir.numbers import qdq
from tests.models import Function, Residual, count, images, residual, sqnr


def test_quantize_at_effort_0_equals_the_steps_and_the_passes():
    model, data = residual(), images()
    graph = qfx.capture(model, data[0])
    prepared = qfx.prepare(graph, target="migraphx")
    for x in data:
        prepared(x)
    steps = [P.Canonicalize(), P.FoldBatchNorm(), P.Annotate("migraphx"), P.ShareObservers()]
    steps += [P.InsertObservers(), P.Calibrate(data), P.InsertQDQ()]
    expected = qfx.quantize(model, data, target="migraphx", effort=0)(data[0])
    assert torch.equal(qfx.convert(prepared)(data[0]), expected)
    assert torch.equal(qfx.Pipeline(steps)(graph).graph_module(data[0]), expected)
    assert torch.equal(graph(data[0]), model(data[0]))
    assert sqnr(model(data[0]), expected) > 30


def test_weights_are_integers_with_no_float_copy():
    q = qfx.quantize(residual(), images())
    matrices = [x for x in q.state_dict().values() if x.ndim > 1 and x.dtype != torch.float64]
    assert [x.dtype for x in matrices] == [torch.int8] * 3


@pytest.mark.parametrize("target", ["migraphx", "tensorrt"])
def test_gpu_targets_are_symmetric_int8(target):
    q = qfx.quantize(residual(), images(), target=target)
    grids = {node.args[2:] for node in q.graph.nodes if node.target is qdq.Q}
    assert grids == {(0, -128, 127, torch.int8)}


def test_a_model_in_training_mode_is_quantized_as_in_eval_mode_and_left_as_it_was():
    model, data = nn.Sequential(Residual(), nn.Dropout()).train(), images()
    model[0].norm.eval()
    modes, state = [m.training for m in model.modules()], copy.deepcopy(model.state_dict())
    q = qfx.quantize(model, data)
    assert [m.training for m in model.modules()] == modes
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(q(data[0]), qfx.quantize(model.eval(), data)(data[0]))


def test_the_graph_does_not_follow_later_changes_to_the_model():
    model, data = residual(), images()
    q = qfx.quantize(model, data, exclude="fc", effort=0)
    before = q(data[0])
    nn.init.zeros_(model.fc.weight)
    assert torch.equal(q(data[0]), before)


def test_a_graph_from_one_sample_takes_any_batch_size():
    model = residual()
    q = qfx.quantize(model, images(8, batch=1))
    x = torch.randn(5, 3, 12, 12)
    assert sqnr(model(x), q(x)) > 30


@pytest.mark.parametrize("source", [list, iter])
def test_an_axis_that_varies_in_calibration_takes_any_size(source):
    model = residual()
    q = qfx.quantize(model, source([torch.randn(2, 3, n, 12) for n in (12, 12, 16)]))
    x = torch.randn(3, 3, 20, 12)
    assert sqnr(model(x), qfx.lower(q)(x)) > 30
    with pytest.raises(qfx.Error, match=r"takes \(any, 3, any, 12\).*dynamic_shapes"):
        q(torch.randn(3, 3, 20, 14))


@pytest.mark.parametrize("effort", [1, 2])
def test_a_model_that_fixes_its_batch_size_gets_whole_batches(effort):
    model = Function(lambda x, fc: fc(x.reshape(150, 4)), nn.Linear(4, 4))
    x = torch.randn(150, 2, 2)
    with pytest.warns(qfx.Warning, match="only a batch size of 150"):
        q = qfx.quantize(model, x, effort=effort)
    assert qfx.compare(model, q, x).layers[0].sensitivity > 30


def test_dynamic_shapes_frees_axes_that_did_not_vary():
    model, x = residual(), torch.randn(1, 3, 20, 14)
    q = qfx.quantize(model, images(), dynamic_shapes={"x": [2, 3]})
    assert sqnr(model(x), q(x)) > 30


@pytest.mark.parametrize(
    ("exclude", "in_float"),
    [
        (["fc"], ["fc"]),
        ("stem", ["stem.0"]),
        (["*.0", "f?"], ["stem.0", "fc"]),
        ([nn.Conv2d], ["stem.0", "conv"]),
    ],
)
def test_exclude_takes_names_globs_and_types(exclude, in_float):
    report = qfx.inspect(qfx.quantize(residual(), images(), exclude=exclude))
    assert [layer.name for layer in report.in_float] == in_float
    assert all("excluded by" in layer.reason for layer in report.in_float)


def test_eval_to_and_deepcopy_work():
    x = images()[0]
    q = qfx.quantize(residual(), x)
    assert torch.equal(copy.deepcopy(q).eval().to("cpu")(x), q(x))
    half = copy.deepcopy(q).to(torch.bfloat16)
    assert half(x.bfloat16()).dtype == torch.bfloat16
    assert sqnr(q(x), half(x.bfloat16())) > 25
    with pytest.raises(qfx.Error, match=r"qfx\.save"):
        pickle.dumps(q)


def test_a_state_dict_brings_its_activation_scales_along():
    x = images()[0]
    first, second = qfx.quantize(residual(), x), qfx.quantize(residual(), x * 5)
    first.load_state_dict(second.state_dict())
    assert torch.equal(first(x), second(x))


def test_weights_without_their_scales_are_refused():
    model, x = residual(), images()[0]
    q = qfx.quantize(model, x)
    before = q(x)
    bare = {k: torch.ones_like(v) for k, v in q.state_dict().items() if k != "activation_qparams"}
    for state in (bare, model.state_dict()):
        with pytest.raises(qfx.Error, match="with their scales"):
            q.load_state_dict(state, strict=False)
    assert torch.equal(q(x), before)


def test_a_target_varies_by_replace():
    cpu = qfx.get_target("cpu")
    per_tensor = dataclasses.replace(cpu, weight=dataclasses.replace(cpu.weight, axis=None))
    assert count(qfx.quantize(residual(), images(), target=per_tensor), qdq.DQ_PER_CHANNEL) == 0
    assert count(qfx.quantize(residual(), images(), target=cpu), qdq.DQ_PER_CHANNEL) == 3


def with_batch(index, change):
    data = images(4)
    data[index] = change(data[index])
    return data


def spoiled(value):
    return lambda x: x.index_fill(3, torch.tensor([0]), value)


@pytest.mark.parametrize("source", [list, iter])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (list, "data is empty"),
        (lambda: with_batch(2, spoiled(torch.nan)), "batch 2 holds NaN"),
        (lambda: with_batch(3, spoiled(torch.inf)), "batch 3 gives infinity at the input 'x'"),
        (lambda: with_batch(0, spoiled(-torch.inf)), "batch 0 gives infinity"),
        (lambda: with_batch(1, torch.Tensor.double), "batch 1 .* dtype torch.float64"),
        (lambda: with_batch(0, torch.Tensor.double), "batch 0 .*torch.float64"),
        (lambda: with_batch(2, lambda x: x[0]), r"batch 2 .* shape \(3, 12, 12\)"),
        (lambda: with_batch(2, lambda x: x[:, :1]), r"batch 2 .* shape \(4, 1, 12, 12\)"),
        (lambda: with_batch(0, lambda x: x[:, :1]), r"batch 0 .*\(4, 1, 12, 12\)"),
        (lambda: ["cat.jpg"], "must hold tensors"),
    ],
)
def test_bad_calibration_data_is_named(data, message, source):
    with pytest.raises(qfx.Error, match=message):
        qfx.quantize(residual(), source(data()))


def test_nan_that_the_model_makes_is_named_with_its_place():
    model = Function(lambda x, fc: fc(x.log()), nn.Linear(4, 4))
    with pytest.raises(qfx.Error, match=r"batch 1 gives NaN at the output of 'log'"):
        qfx.quantize(model, [torch.rand(2, 4), -torch.rand(2, 4)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": ["fcc"]}, "'fcc' matches nothing.*Did you mean 'fc'"),
        ({"exclude": [nn.LSTM]}, "matches nothing"),
        ({"exclude": ["*"]}, "Nothing in this model can be quantized"),
        ({"target": "tpu"}, "no target 'tpu'.*'migraphx'"),
        ({"effort": 3}, "0, 1 or 2"),
        ({"dynamic_shapes": {"y": [2]}}, "names 'y'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(qfx.Error, match=message):
        qfx.quantize(residual(), images(), **options)


def test_a_model_with_nothing_to_quantize_is_an_error():
    with pytest.raises(qfx.Error, match="Nothing in this model can be quantized"):
        qfx.quantize(nn.LayerNorm(4), torch.randn(2, 4))


def test_a_model_that_cannot_be_captured_is_shown_its_line():
    def branching(x, fc):
        return fc(x) if x.sum() > 0 else x

    with pytest.raises(qfx.Error, match=r"test_api\.py, line \d+ \(`return fc\(x\) if x\.sum"):
        qfx.quantize(Function(branching, nn.Linear(4, 4)), torch.randn(2, 4))


def test_verbs_out_of_order_name_the_missing_step():
    model = residual()
    graph = qfx.capture(model, images()[0])
    for verb, argument, message in [
        (qfx.convert, qfx.prepare(graph), "calibrat"),
        (qfx.convert, graph, r"qfx\.prepare"),
        (qfx.lower, qfx.prepare(graph), r"qfx\.convert"),
        (qfx.lower, model, r"qfx\.quantize"),
        (qfx.prepare, qfx.quantize(model, images()), "already quantized"),
    ]:
        with pytest.raises(qfx.Error, match=message):
            verb(argument)


def test_an_engine_that_is_unknown_or_not_installed_is_named(monkeypatch):
    from qfx.engines.onnx import onnxruntime

    graph = qfx.capture(residual(), images()[0])
    with pytest.raises(qfx.Error, match=r"no engine 'tvm'.*openvino"):
        qfx.lower(graph, engine="tvm")
    with pytest.raises(qfx.Error, match=r"no option 'thread'.*threads"):
        qfx.lower(graph, thread=1)
    onnxruntime.runtime.cache_clear()
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(qfx.Error, match="pip install onnxruntime"):
        qfx.lower(graph, engine="onnxruntime")
