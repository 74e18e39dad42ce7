"""What only a GPU can run: CUDA graphs, streams, tuning, and tensors of many gigabytes."""

import concurrent.futures
import itertools

import pytest
import torch
import triton
from torch import nn
from torch._dynamo.utils import counters

import qfx
from qfx.engines.triton import library
from tests.engines.triton.engines import assert_as_exact, needs_gpu
from tests.engines.triton.layers import LAYERS
from tests.models import Function, images, residual, sqnr

pytestmark = [needs_gpu, pytest.mark.usefixtures("no_gradients")]


@pytest.fixture
def graph():
    return qfx.quantize(residual().cuda(), images(), target="gpu")


def image(batch, size=12):
    return torch.randn(batch, 3, size, size, device="cuda")


def launches(call):
    """The names of what the host asks of the GPU's driver in a call."""
    with torch.profiler.profile(activities=list(torch.profiler.supported_activities())) as profile:
        call()
    return [event.name for event in profile.events() if event.name.startswith(("cu", "hip"))]


def test_a_shape_that_recurs_is_one_launch_that_waits_for_nothing_and_overwrites_nothing(graph):
    fast, xs = qfx.lower(graph, strict=True), [image(4) for _ in range(6)]
    results = [fast(x) for x in xs]
    direct = qfx.lower(graph, replay=False)
    assert all(torch.equal(y, direct(x)) for x, y in zip(xs, results, strict=True))
    asked = launches(lambda: fast(xs[0]))
    assert [name for name in asked if "Launch" in name] in (["cudaGraphLaunch"], ["hipGraphLaunch"])
    assert not any("StreamSynchronize" in name for name in asked)
    assert qfx.inspect(fast).remarks == ()
    with torch.inference_mode():
        assert torch.equal(fast(xs[1].clone()), results[1])
    assert torch.equal(fast(xs[2].mT.contiguous().mT), results[2])
    assert fast(image(0)).shape == (0, 5)


def test_new_shapes_compile_nothing_and_take_no_more_memory(monkeypatch):
    model, (_, width) = LAYERS["masked"]
    graph = qfx.quantize(model, [torch.randn(2, n, width) for n in (9, 20)], target="gpu")
    fast = qfx.lower(graph, strict=True)
    for _ in range(3):
        fast(torch.randn(40, 90, width, device="cuda"))
    monkeypatch.setattr(library, "build", None)
    compiles, reserved = counters["aot_autograd"]["total"], []
    for batch, length in itertools.product((1, 2, 7, 16, 33), range(1, 90, 2)):
        x = torch.randn(batch, length, width, device="cuda")
        first, _, replayed = (fast(x) for _ in range(3))
        assert torch.equal(first, replayed) and sqnr(graph(x.cpu()), first.cpu()) > 30
        reserved.append(torch.cuda.memory_reserved())
    assert counters["aot_autograd"]["total"] == compiles
    assert reserved[-1] - reserved[0] < 64 << 20


@pytest.mark.parametrize("warm", [False, True])
def test_threads_on_their_own_streams_may_synchronize_and_draw_random_numbers(graph, warm):
    fast, direct = qfx.lower(graph, strict=True), qfx.lower(graph, replay=False)
    direct(image(2))
    if warm:
        fast(image(2))

    def serve(index):
        pairs = []
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            for step in range(60):
                pairs.append((x := image(1 + (index + step) % 3), fast(x)))
                if index % 2:
                    torch.cuda.synchronize()
        return pairs

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        served = list(pool.map(serve, range(4)))
    torch.cuda.synchronize()
    assert qfx.inspect(fast).remarks == qfx.inspect(direct).remarks == ()
    errors = [[sqnr(direct(x), y) for x, y in pairs] for pairs in served]
    assert [
        (i, j, db) for i, row in enumerate(errors) for j, db in enumerate(row) if db < 999
    ] == []


def test_the_callers_own_cuda_graph_holds_a_call(graph):
    fast, x, recorded = qfx.lower(graph, strict=True), image(4), torch.cuda.CUDAGraph()
    with pytest.raises(qfx.Error, match="Call the model once"), torch.cuda.graph(recorded):
        fast(x + 1)
    fast(x)
    with torch.cuda.graph(recorded := torch.cuda.CUDAGraph()):
        y = fast(x)
    x.copy_(image(4))
    recorded.replay()
    assert torch.equal(y, fast(x))


def test_an_op_that_waits_for_the_gpu_is_not_replayed_and_inspect_says_so():
    model, x = (
        Function(lambda x, f: (y := f(x))[y > 0], nn.Linear(16, 16)).cuda(),
        torch.randn(8, 16).cuda(),
    )
    fast = qfx.lower(graph := qfx.quantize(model, x, target="gpu"), strict=True)
    for _ in range(4):
        torch.testing.assert_close(fast(x), graph(x))
    assert "not replayed" in qfx.inspect(fast).remarks[0]
    assert torch.rand(2, device="cuda").max() < 1


@pytest.mark.parametrize("target", ["gpu", "gpu-fp8", "gpu-w4"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_model_in_16_bits_keeps_them(target, dtype):
    model = nn.TransformerEncoderLayer(128, 2, 256, batch_first=True).to("cuda", dtype).eval()
    x = torch.randn(8, 40, 128).to("cuda", dtype)
    fast = qfx.lower(graph := qfx.quantize(model, x, target=target), strict=True)
    assert fast(x).dtype == dtype
    assert_as_exact(fast, graph, model, x)


@pytest.mark.parametrize(
    "name", ["stem", "negative_pool", "odd_channels", "overlapping", "depthwise"]
)
@pytest.mark.parametrize("target", ["gpu", "gpu-fp8", "cpu-vnni"])
def test_inductor_lays_out_inputs_of_any_size(name, target):
    model, (channels, *_) = LAYERS[name]
    data = [torch.randn(4, channels, n, n + 3) for n in (12, 17)]
    fast = qfx.lower(
        graph := qfx.quantize(model, data, target=target), engine="triton", strict=True
    )
    for shape in ((3, 14, 9), (1, 21, 32)):
        assert_as_exact(fast, graph, model, torch.randn(shape[0], channels, *shape[1:]))


def test_tuning_happens_in_the_first_call_and_keeps_the_result(graph, monkeypatch):
    x, tuned = image(64), qfx.lower(graph, tune=True, strict=True)
    assert torch.equal(tuned(x), qfx.lower(graph)(x))
    monkeypatch.setattr(library, "build", None)
    monkeypatch.setattr(triton.testing, "do_bench_cudagraph", None)
    assert torch.equal(tuned(x[:3]), tuned(x)[:3])


@pytest.mark.parametrize(
    "layer",
    [nn.Conv2d(32, 32, 1), nn.Conv2d(32, 32, 3, 1, 1), nn.Conv2d(32, 32, 3, 1, 1, groups=32)],
)
def test_offsets_past_two_to_the_31_reach_the_last_sample(layer):
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("the GPU has under 24 GiB free")
    sample = torch.randn(2, 32, 256, 256, device="cuda").half()
    fast = qfx.lower(
        qfx.quantize(layer.cuda().half(), sample, target="gpu"), strict=True, verify=False
    )
    x = sample.repeat(520, 1, 1, 1)
    assert x.numel() > 2**31
    assert torch.equal(fast(x)[-2:], fast(sample))


def test_both_backends_run_on_this_engine(graph):
    x = image(4)
    for backend in ("qfx", "qfx_triton"):
        torch.compiler.reset()
        fast = torch.compile(graph, backend=backend, fullgraph=True)
        assert all(sqnr(graph(x), fast(x)) > 40 for _ in range(3))
        assert any("GraphLaunch" in name for name in launches(lambda fast=fast: fast(x)))


def test_compare_times_it_against_compiled_float16():
    model = residual().cuda()
    report = qfx.compare(model, qfx.lower(qfx.quantize(model, images(), target="gpu")), images(1))
    assert "as fast as compiled float16 on triton" in str(report)
    assert report.inspection.executed_int8_share == 1 and report.sqnr > 25
