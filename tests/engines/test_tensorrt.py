"""Profiles, engine files, the cache, the log and errors."""

import concurrent.futures
import functools
import logging
import sys

import pytest
import torch
from torch import nn
from torch.cuda import CUDAGraph

import qfx
from qfx.converters import build
from qfx.engines.tensorrt.binding import has_gpu
from qfx.engines.tensorrt.builder import TensorRTBuilder
from qfx.engines.tensorrt.engine import EngineFile, TensorRT
from qfx.engines.tensorrt.runner import Context
from tests.engines.tensorrt_engines import (
    ReadBack,
    assert_agrees,
    needs_gpu,
    needs_tensorrt,
    on_both,
)
from tests.models import Function, images, residual

pytestmark = needs_tensorrt
DYNAMIC = torch.export.Dim.DYNAMIC


@functools.cache
def example(sides_vary=False):
    """A model, and its graph from examples of batch 1."""
    torch.manual_seed(0)
    model, axes = residual(), ({2: DYNAMIC, 3: DYNAMIC},) if sides_vary else None
    return model, qfx.quantize(model, images(8, 1), target="tensorrt", dynamic_shapes=axes)


def check(lowered, batch, side=None):
    model, graph = example(side is not None)
    assert_agrees(lowered, graph, model, torch.randn(batch, 3, side or 12, side or 12))


@pytest.fixture
def builds(monkeypatch):
    """The ranges of each engine that is built."""
    seen, serialize = [], TensorRT.serialize

    def watched(self, built, profile):
        seen.append(profile.ranges)
        return serialize(self, built, profile)

    for cls in (TensorRT, EngineFile):
        monkeypatch.setattr(cls, "serialize", watched)
    return seen


def along(ranges, axis, name="x"):
    return tuple(shape[axis] for shape in ranges[name])


@on_both
def test_two_batch_sizes_get_an_engine_each_and_a_third_serves_the_rest(engine, builds):
    lowered = qfx.lower(example()[1], engine=engine())
    for batch in (1, 5, 7, 32, 2, 1):
        check(lowered, batch)
    assert [along(ranges, 0) for ranges in builds] == [(1, 1, 1), (5, 5, 5), (1, 7, 32)]


@on_both
def test_pytorchs_choice_of_conv_kernels_does_not_narrow_the_range(engine, builds):
    model = nn.Conv2d(3, 4, 1)
    lowered = qfx.lower(qfx.capture(model, images()[0]), engine=engine(profile=(1, 8, 64)))
    with torch.no_grad():
        for x in (torch.randn(batch, 3, 12, 12) for batch in (1, 64)):
            torch.testing.assert_close(lowered(x), model(x))
    assert len(builds) == 1


@on_both
def test_a_shape_outside_the_default_range_rebuilds_once(engine, builds, caplog):
    lowered = qfx.lower(example(True)[1], engine=engine())
    for batch, side in [(1, 12), (33, 12), (2, 40), (64, 8), (1, 64)]:
        check(lowered, batch, side)
    assert [ranges["x"][2] for ranges in builds] == [
        (32, 3, 32, 32),
        (64, 3, 32, 32),
        (64, 3, 64, 64),
    ]
    assert "Rebuilding the engine for [(33, 3, 12, 12)]" in caplog.text


@on_both
def test_a_shape_outside_the_users_range_is_an_error(engine, builds):
    lowered = qfx.lower(example()[1], engine=engine(profile=(2, 4, 40)))
    for batch in (1, 40, 41, 2):
        if 2 <= batch <= 40:
            check(lowered, batch)
            continue
        with pytest.raises(qfx.Error, match=rf"\({batch}, 3, 12, 12\).*2 to 40 on axis 0"):
            check(lowered, batch)
    assert [along(ranges, 0) for ranges in builds] == [(2, 4, 40)]


@on_both
def test_a_profile_can_give_whole_shapes(engine, builds):
    shapes = ((1, 3, 8, 8), (2, 3, 12, 12), (4, 3, 48, 50))
    check(qfx.lower(example(True)[1], engine=engine(profile={"x": shapes})), 3, 48)
    assert builds == [{"x": shapes}]


def test_an_input_that_the_profile_does_not_name_follows_its_batch_range(builds, tmp_path):
    class Pair(nn.Module):
        def forward(self, x, y):
            return x + 1, y + 1

    graph = qfx.capture(Pair(), (torch.ones(2, 3), torch.ones(2, 4)))
    qfx.export(graph, tmp_path / "model.engine", profile={"x": [(1, 3), (8, 3), (99, 3)]})
    assert along(builds[0], 0, "y") == (1, 8, 99)


def test_the_default_range_stays_within_what_the_model_takes(builds, tmp_path):
    model = Function(
        lambda x, conv, table: conv(x + table[: x.shape[2]]), nn.Conv1d(2, 2, 5), torch.ones(20)
    )
    graph = qfx.capture(model, torch.randn(2, 2, 9), dynamic_shapes=({2: DYNAMIC},))
    qfx.export(graph, tmp_path / "model.engine")
    [[name]] = builds
    low, usual, high = along(builds[0], 2, name)
    assert low in (5, 6)  # PyTorch may assume that the conv's result is longer than 1.
    assert (usual, high) == (9, 20)
    with pytest.raises(qfx.Error, match=r"21\)\], for which the graph does not hold"):
        shapes = [(1, 2, 6), (1, 2, 9), (1, 2, 21)]
        qfx.export(graph, tmp_path / "model.engine", profile={name: shapes})


def test_a_files_range_stays_on_the_branch_that_was_captured(builds, tmp_path):
    with pytest.warns(qfx.Warning, match="only where"):
        graph = qfx.capture(Function(lambda x: x + 1 if x.shape[0] < 7 else x), torch.ones(2, 3))
    qfx.export(graph, tmp_path / "model.engine")
    assert list(builds[0].values()) == [((1, 3), (2, 3), (6, 3))]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"profile": 8}, "least, the usual and the greatest"),
        ({"profile": (1, 8)}, "least, the usual and the greatest"),
        ({"profile": (4, 2, 8)}, "in that order"),
        ({"profile": (0, 2, 8)}, "from 1 up"),
        ({"profile": {"y": [(1, 3, 12, 12)] * 3}}, r"'y', but the inputs are \['x'\]"),
        ({"profile": {"x": (1, 2, 3)}}, "three shapes of 4 axes"),
        ({"profile": {"x": [(1, 3, 12, 13)] * 3}}, r"takes \(any, 3, 12, 12\)"),
        ({"precision": "int4"}, "float16"),
        ({"optimization_level": 6}, "0 to 5"),
        ({"package": "trt"}, "tensorrt-rtx"),
    ],
)
def test_a_bad_option_is_an_error_at_once(options, message, tmp_path):
    with pytest.raises(qfx.Error, match=message):
        qfx.lower(example()[1], engine=ReadBack(**options))
    with pytest.raises(qfx.Error, match=message):
        qfx.export(example()[1], tmp_path / "model.engine", **options)
    assert list(tmp_path.iterdir()) == []


@on_both
@torch.no_grad()
def test_int8_crosses_an_op_that_stays_in_pytorch(engine):
    convs = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)
    model, [x] = Function(lambda x, a, b: b(a(x).lgamma()) + b(x), *convs), images(1)
    graph = qfx.quantize(model, x, target="tensorrt", effort=0)
    with pytest.warns(qfx.Warning, match="lgamma"):
        lowered = qfx.lower(graph, engine=engine(profile=(1, 2, 8)))
    with pytest.warns(qfx.Warning, match="`profile` has no effect"):
        assert_agrees(lowered, graph, model, x)


@on_both
def test_torch_compile_builds_an_engine(engine, builds, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr("qfx.engines.tensorrt.TensorRT", engine)
    check(torch.compile(example()[1], backend="qfx_tensorrt"), 5)
    assert len(builds) == 1


@on_both
def test_the_cache_serves_the_same_graph_and_options_only(engine, builds, tmp_path):
    def builds_after(graph=None, **options):
        lowered = qfx.lower(graph or example()[1], engine=engine(cache_dir=tmp_path, **options))
        with torch.no_grad():
            lowered(images()[0])
        return len(builds)

    assert [builds_after(), builds_after()] == [1, 1]
    [entry] = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert [builds_after(), builds_after()] == [2, 2]
    assert builds_after(precision="float16") == 3
    assert builds_after(profile=(1, 4, 8)) == 4
    assert builds_after(optimization_level=1) == 5
    assert builds_after(qfx.quantize(residual(), images(), target="tensorrt")) == 6


def test_an_engine_file_holds_its_weights_in_int8(tmp_path):
    model, x = nn.Conv2d(512, 512, 3), torch.randn(1, 512, 4, 4)
    qfx.export(qfx.quantize(model, x, target="tensorrt", effort=0), tmp_path / "int8.engine")
    qfx.export(qfx.capture(model, x), tmp_path / "float.engine")
    qfx.export(qfx.capture(model, x), tmp_path / "bfloat16.engine", precision="bfloat16")
    sizes = {path.stem: path.stat().st_size / model.weight.numel() for path in tmp_path.iterdir()}
    assert sizes == pytest.approx({"int8": 1, "bfloat16": 2, "float": 4}, abs=0.3)


@pytest.mark.skipif(has_gpu(), reason="there is a GPU")
def test_without_a_gpu_lower_says_so_at_once(builds):
    with pytest.raises(qfx.Error, match=r"NVIDIA GPU.*model\.engine"):
        qfx.lower(example()[1])
    assert builds == []


def test_a_missing_package_is_an_error_that_says_how_to_install_it(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    with pytest.raises(qfx.Error, match="pip install tensorrt-rtx"):
        qfx.export(example()[1], tmp_path / "model.engine", package="tensorrt-rtx")


def test_tensorrts_log_reaches_logging(caplog, tmp_path):
    with caplog.at_level(logging.DEBUG, "qfx.tensorrt"):
        qfx.export(example()[1], tmp_path / "model.engine")
    assert any("'stem.0' (conv2d)" in r.message for r in caplog.records if r.name == "qfx.tensorrt")


@pytest.fixture
def unbuildable(monkeypatch):
    def undilated(self, *args):
        return self._convolve("deconvolution_nd", *args)

    # This way to convert the layer passes the network's checks, and fails in the kernel compiler.
    monkeypatch.setattr(TensorRTBuilder, "conv_transpose", undilated)
    layers = [nn.Conv2d(3, 3, 1) for _ in range(5)]
    layers[2] = nn.ConvTranspose2d(3, 3, 2, stride=3, dilation=2)
    return qfx.quantize(nn.Sequential(*layers), images(), target="tensorrt", effort=0)


def test_a_part_that_cannot_be_built_runs_in_pytorch_with_a_warning(unbuildable):
    lowered, [x] = qfx.lower(unbuildable, engine=ReadBack(package="tensorrt-rtx")), images(1)
    with pytest.warns(qfx.Warning, match=r"PyTorch, not tensorrt, .*cannot build '2'"):
        assert torch.equal(lowered(x), unbuildable(x))
    assert torch.equal(lowered(x[:1]), unbuildable(x[:1]))
    assert lowered.plan.parts == []


def test_a_failed_build_names_the_node_also_where_tensorrt_does_not(unbuildable, caplog, tmp_path):
    with pytest.raises(qfx.Error, match=r"cannot build '2' \(conv_transpose2d\).*Dilated"):
        qfx.export(unbuildable, tmp_path / "model.engine", package="tensorrt-rtx")
    assert any(record.levelno == logging.ERROR for record in caplog.records)
    assert list(tmp_path.iterdir()) == []


@needs_gpu
@torch.no_grad()
def test_an_engine_file_loads_and_runs(tmp_path):
    model, graph = example()
    qfx.export(graph, tmp_path / "model.engine")
    context = Context(EngineFile().trt, (tmp_path / "model.engine").read_bytes(), "cuda")

    def run(x):
        context({"x": x.cuda()}, {"output_0": (y := torch.empty(len(x), 5, device="cuda"))})
        return y.cpu()

    assert_agrees(run, graph, model, torch.randn(5, 3, 12, 12))


@needs_gpu
@torch.no_grad()
def test_calls_are_ordered_on_each_threads_current_stream():
    lowered, batches = qfx.lower(example()[1]), [x.cuda() for x in images(8)]
    expected = [lowered(x[1:]) for x in batches]
    torch.cuda.synchronize()

    def run(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            late = torch.zeros_like(x)
            torch.cuda._sleep(10**7)
            return lowered(late.copy_(x)[1:]).cpu()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(run, batches)), [y.cpu() for y in expected])


@needs_gpu
@torch.no_grad()
def test_a_call_on_the_default_stream_does_not_wait_for_the_gpu():
    lowered, x = qfx.lower(example()[1]), images()[0].cuda()
    expected, late = lowered(x).cpu(), torch.zeros_like(x)
    torch.cuda._sleep(10**9)
    result = lowered(late.copy_(x))
    late.zero_()
    assert not torch.cuda.current_stream().query()
    torch.testing.assert_close(result.cpu(), expected)


@needs_gpu
@torch.no_grad()
def test_a_cuda_graph_replays_after_calls_with_other_shapes_and_a_rebuild():
    lowered, (x, other) = qfx.lower(example()[1]), (x.cuda() for x in images(2))
    with pytest.raises(qfx.Error, match="before the capture"), torch.cuda.graph(CUDAGraph()):
        lowered(x + 1)
    expected = lowered(other)
    with torch.cuda.graph(graph := CUDAGraph()):
        result = lowered(x)
    lowered(x[:1])
    lowered(x.repeat(40, 1, 1, 1))
    x.copy_(other)
    graph.replay()
    torch.testing.assert_close(result, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_four_bit_weights_build_for_a_model_in_16_bits(dtype, tmp_path):
    model, x = nn.Linear(1024, 1024).to(dtype), torch.randn(8, 1024).to(dtype)
    qfx.export(
        qfx.quantize(model, x, target="tensorrt-w4", effort=0), path := tmp_path / "model.engine"
    )
    assert path.stat().st_size < model.weight.nbytes / 2


@pytest.mark.parametrize("target", ["nvfp4", "mxfp4"])
def test_fp4_builds_with_its_weights_packed_and_its_inputs_quantized(target, tmp_path):
    graph = qfx.quantize(nn.Linear(2048, 2048), torch.randn(2, 8, 2048), target=target, effort=0)
    qfx.export(graph, path := tmp_path / "model.engine")
    assert path.stat().st_size < 0.8 * 2048 * 2048  # It holds kernels too.
    network = build(graph, EngineFile().builder()).network
    kinds = [network.get_layer(i).type.name for i in range(network.num_layers)]
    assert kinds.count("DYNAMIC_QUANTIZE") == 1


def test_what_an_early_tensorrt_rtx_lacks_is_said_at_once(monkeypatch):
    monkeypatch.setattr("qfx.engines.tensorrt.binding._version", lambda _: (1, 6))
    engine = ReadBack(package="tensorrt-rtx")
    with pytest.raises(qfx.Error, match=r"no int8 conv.*triton"):
        qfx.lower(example()[1], engine=engine)
    with pytest.warns(qfx.Warning, match="TF32.*triton"):
        qfx.lower(qfx.capture(nn.Linear(4, 4), torch.ones(2, 4)), engine=engine)
