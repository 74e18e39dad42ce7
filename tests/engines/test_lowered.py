import concurrent.futures
import copy
import gc
import os
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import qfx
from qfx.engines.wrappers.bound import runner_of
from qfx.testing import assert_engine_agrees
from tests.models import Function, images, residual, sqnr

pytestmark = pytest.mark.parametrize("engine", ["openvino", "onnxruntime"])


@pytest.fixture(scope="module")
def graph():
    torch.manual_seed(0)
    return qfx.quantize(residual(), images())


def test_every_layer_runs_on_an_int8_kernel(graph, engine):
    report = qfx.inspect(qfx.lower(graph, engine=engine))
    assert (report.executed_int8_share, report.partitions, report.in_pytorch) == (1, 1, ())


@pytest.mark.parametrize(
    "layer",
    [nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 1, 2), nn.Conv2d(8, 16, 3, groups=4), nn.Linear(8, 8)],
    ids=str,
)
def test_a_layer_with_a_float_result_runs_on_an_int8_kernel(layer, engine):
    q = qfx.quantize(nn.Sequential(layer, nn.SiLU()), torch.randn(2, 8, 8, 8))
    assert qfx.inspect(qfx.lower(q, engine=engine)).executed_int8_share == 1


@pytest.mark.parametrize("effort", [0, 1])
@pytest.mark.parametrize("low, high", [(0, 6), (-1, 1), (0.5, 2)])
def test_a_clamp_that_is_reached_keeps_its_bounds_and_its_convs_in_int8(low, high, effort, engine):
    depthwise = nn.Conv2d(8, 8, 3, groups=8), nn.ReLU(), nn.Conv2d(8, 8, 1)
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Hardtanh(low, high), *depthwise)
    x = torch.randn(2, 8, 8, 8) * 10
    q = qfx.quantize(model, x, effort=effort)
    assert qfx.inspect(qfx.lower(q, engine=engine)).executed_int8_share == 1
    assert_engine_agrees(q, [x * 3], engine=engine)


def test_the_integers_that_an_engine_returns_are_those_that_it_computed_with(engine):
    """Half the means of two integers are ties, which int8 and uint8 round apart at this scale."""
    torch.manual_seed(1)
    first, second = nn.Conv3d(4, 4, 1, groups=4, bias=False), nn.Conv2d(4, 2, 2, 2, groups=2)
    model = Function(lambda x, a, b: b(torch.mean(a(x.transpose(1, -1)), 4)), first, second)
    data = [torch.randn(3, 2, 3, 5, 4)]
    with warnings.catch_warnings(action="ignore"):  # Without VNNI, these weights could saturate.
        assert_engine_agrees(qfx.quantize(model, data, target="qnnpack"), data, engine=engine)


def test_a_float_graph_runs_on_no_int8_kernel(engine):
    lowered = qfx.lower(qfx.capture(residual(), images()[0]), engine=engine)
    assert qfx.inspect(lowered).executed_int8_share == 0


def test_threads_and_later_calls_leave_results_alone(graph, engine):
    fast = qfx.lower(graph, engine=engine)
    inputs = [torch.randn(1 + i % 7, 3, 12, 12) for i in range(42)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(fast, inputs))
    assert min(sqnr(graph(x), y) for x, y in zip(inputs, results, strict=True)) > 45


def test_inputs_of_any_layout_and_an_empty_batch(graph, engine):
    fast, x = qfx.lower(graph, engine=engine), images()[0]
    for same in (x.contiguous(memory_format=torch.channels_last), x.mT.contiguous().mT):
        assert torch.equal(copy.deepcopy(fast)(same), fast(x))
    with pytest.warns(qfx.Warning, match="PyTorch"):
        assert fast(x[:0]).shape == (0, 5)


def test_bad_calls_are_named(graph, engine):
    fast = qfx.lower(graph, engine=engine)
    with pytest.raises(qfx.Error, match="has shape"):
        fast(torch.randn(1, 3, 12, 13))
    with pytest.raises(qfx.Error, match="gradients"):
        fast(torch.randn(1, 3, 12, 12, requires_grad=True))
    lookup = qfx.lower(qfx.capture(nn.Embedding(5, 2), torch.tensor([[1, 2]])), engine=engine)
    with pytest.raises(qfx.Error, match="5 rows, but got indices from 1 to 5"):
        lookup(torch.tensor([[1, 5]]))


def test_an_op_without_a_converter_stays_in_pytorch_and_is_reported(engine):
    model = Function(lambda x, a, b: b(a(x).lgamma()) + x, nn.Linear(8, 8), nn.Linear(8, 8))
    q, x = qfx.quantize(model, torch.randn(16, 8)), torch.randn(3, 8)
    with pytest.warns(qfx.Warning, match="no converter for aten.lgamma"):
        fast = qfx.lower(q, engine=engine)
    report = qfx.inspect(fast)
    assert ([op.op for op in report.in_pytorch], report.partitions) == (["lgamma"], 2)
    assert sqnr(q(x), fast(x)) > 60
    with pytest.raises(qfx.Error, match="lgamma"):
        qfx.lower(q, engine=engine, strict=True)


def test_autocast_changes_no_call_then_or_later(graph, engine):
    x = torch.randn(3, 3, 12, 12)
    expected = qfx.lower(graph, engine=engine)(x)
    with torch.autocast("cpu"):
        fast = qfx.lower(graph, engine=engine)
        results = [fast(x), fast(images()[0])]
    assert torch.equal(results[0], expected) and torch.equal(fast(x), expected)
    assert results[1].dtype == fast(images()[0]).dtype == torch.float32


def test_nan_in_an_input_is_refused_on_request(graph, engine):
    fast, x = copy.deepcopy(qfx.lower(graph, engine=engine, check_nan=True)), images()[0]
    assert fast(x).isfinite().all()
    x[1, 2, 3, 4] = torch.nan
    with pytest.raises(qfx.Error, match="input x holds NaN"):
        fast(x)


@pytest.mark.parametrize(
    "layer", [nn.ConvTranspose2d(8, 8, 2, 2), nn.ConvTranspose2d(8, 8, 3, groups=2)]
)
def test_a_quantized_layer_without_an_int8_kernel_is_named(layer, engine):
    q = qfx.quantize(nn.Sequential(nn.Conv2d(8, 8, 1), layer), torch.randn(2, 8, 8, 8))
    with pytest.warns(qfx.Warning, match=r"computes in float '1' \(conv_transpose2d\)"):
        report = qfx.inspect(qfx.lower(q, engine=engine))
    assert [layer.name for layer in report.in_float] == ["1"]
    assert report.int8_share == report.executed_int8_share > 0


@pytest.mark.parametrize("activation", [nn.SiLU(), nn.ReLU6()])
def test_a_depthwise_conv_is_named_just_if_it_runs_in_float(activation, engine):
    model = nn.Sequential(nn.Conv2d(8, 16, 3, groups=8), activation, nn.Conv2d(16, 8, 1))
    q = qfx.quantize(model, x := torch.randn(2, 8, 8, 8))
    with warnings.catch_warnings(record=True, action="always") as caught:
        report = qfx.inspect(fast := qfx.lower(q, engine=engine, strict=True))
    named = any("'0' (conv2d), because its int8 depthwise" in str(one.message) for one in caught)
    expected = engine == "onnxruntime" and isinstance(activation, nn.SiLU)
    assert named == expected == (report.executed_int8_share < 1)
    assert report.int8_share == report.executed_int8_share
    assert sqnr(q(x), fast(x)) > 50


def test_a_layer_is_named_just_if_the_engine_chose_no_int8_kernel_for_it(engine):
    model = nn.Sequential(nn.Linear(8, 1), nn.Linear(1, 1), nn.Linear(1, 8))
    fast = qfx.lower(qfx.quantize(model, x := torch.randn(16, 8)), engine=engine)
    with warnings.catch_warnings(record=True, action="always") as caught:
        fast(x)
    named = any("computes in float '1' (linear)" in str(one.message) for one in caught)
    assert named == (qfx.inspect(fast).executed_int8_share < 1) == (engine == "openvino")


FORKS = """
import gc, os, signal, sys, torch, qfx
torch.set_num_threads(2)
model, x = torch.nn.Conv2d(16, 32, 3), torch.randn(4, 16, 64, 64)
q = qfx.quantize(model, x)
expected, fast = q(x), qfx.lower(q, engine=sys.argv[1], strict=True)
for _ in range(2):  # Before any call, and after some.
    if (child := os.fork()) == 0:
        signal.alarm(60)
        assert all(torch.allclose(fast(x[:n]), expected[:n], atol=0.05) for n in (4, 3))
        del fast
        gc.collect()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    fast(x), qfx.inspect(fast).executed_int8_share
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_runs_a_lowered_module_and_exits(engine):
    run = subprocess.run([sys.executable, "-c", FORKS, engine], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


class Heavy(nn.Module):
    """Large constants: contiguous, transposed, broadcast, fused by an engine, and returned."""

    def __init__(self):
        super().__init__()
        self.table, self.fc = nn.Embedding(500, 64), nn.Linear(64, 96)
        self.conv = nn.Conv2d(96, 32, 3, padding=1).to(memory_format=torch.channels_last)
        self.gain, self.mask = nn.Parameter(torch.rand(32, 1, 1) + 1), torch.rand(1, 64) > 0.5
        self.cube = nn.Parameter(torch.randn(4, 32, 16))

    def forward(self, ids):
        x = torch.where(self.mask.expand(16, 64), self.table(ids), 0.5)
        y = self.conv(self.fc(x).mT.unflatten(2, (4, 4))) * self.gain
        return y.flatten(2)[..., None] + self.cube.permute(1, 2, 0), self.fc.weight * 2


def tokens(batch):
    return torch.randint(500, (batch, 16))


@pytest.mark.parametrize("quantized", [False, True])
@torch.no_grad()
def test_programs_neither_write_to_the_weights_nor_follow_the_users_graph(engine, quantized):
    graph = (qfx.quantize if quantized else qfx.capture)(Heavy(), tokens(2))
    original, fast = copy.deepcopy(graph), qfx.lower(graph, engine=engine, strict=True)
    held = copy.deepcopy(fast.graph.state_dict())
    for batch in range(2, 8):  # The last ones share a program with dynamic shapes.
        for ids in (tokens(batch), tokens(2)):
            assert min(map(sqnr, original(ids), fast(ids))) > (45 if quantized else 100)
        graph.load_state_dict({k: torch.ones_like(x) for k, x in graph.state_dict().items()})
    torch.testing.assert_close(fast.graph.state_dict(), held, rtol=0, atol=0)


@torch.no_grad()
def test_a_large_constant_may_be_a_result_or_be_read_in_two_layouts(engine):
    def body(x, unused, fc):
        return fc(x) @ fc.weight, fc.weight.relu(), fc.weight.T + 1, fc.weight[8:] * x[0]

    model, x = Function(body, nn.Linear(64, 64)), torch.randn(2, 64)
    fast = qfx.lower(qfx.capture(model, (x, x + 1)), engine=engine, strict=True)
    for _ in range(2):
        torch.testing.assert_close(results := fast(x, x), model(x, x), rtol=1e-4, atol=1e-4)
        for result in results:
            result.zero_()


@torch.no_grad()
def test_all_programs_read_one_embedding_table_and_keep_it_alive(engine):
    fast = qfx.lower(qfx.capture(nn.Embedding(5000, 64), tokens(2)), engine=engine, verify=False)
    inputs = [tokens(batch) for batch in range(2, 8)]
    before = [fast(ids) for ids in inputs]
    [table] = fast.graph.parameters()
    table += 1
    assert all(torch.equal(fast(ids), y + 1) for ids, y in zip(inputs, before, strict=True))
    run, storage = runner_of(fast.plan.parts[0].program), StorageWeakRef(table.untyped_storage())
    del fast, table
    gc.collect()
    assert not storage.expired()
    run(inputs[:1], [result := torch.empty(2, 16, 64)])
    assert torch.equal(result, before[0] + 1)


def hardest_layers():
    """Weights of one sign on inputs near 255: first all large, then large only in turn."""
    layers = [
        (nn.Linear(64, 32), (9, 64)),
        (nn.Conv1d(16, 32, 3), (16, 20)),
        (nn.Conv2d(3, 16, 3), (3, 9, 9)),
        (nn.Conv2d(32, 32, 1), (32, 9, 9)),
        (nn.Conv2d(12, 16, 3, padding=1), (12, 9, 9)),
        (nn.Conv2d(16, 8, 3, groups=4), (16, 9, 9)),
        (nn.Conv2d(16, 16, 3, groups=16), (16, 9, 9)),
        (nn.Conv3d(8, 16, 2), (8, 4, 4, 4)),
        (nn.ConvTranspose2d(16, 16, 2, 2), (16, 5, 5)),
    ]
    for layer, shape in layers:
        nn.init.uniform_(layer.weight, 0.9, 1)
        yield layer, shape
        layer = copy.deepcopy(layer)
        layer.weight.data[:, 1::4] *= 0.01
        layer.weight.data[:, 2::4] *= 0.01
        yield layer, shape


class Together(nn.ModuleList):
    """Each layer twice: once with a float result, and once with a quantized one."""

    def forward(self, *xs):
        outputs = [layer(x) for layer, x in zip(self, xs, strict=True)]
        again = [layer(x).flatten(2).relu() for layer, x in zip(self, xs, strict=True)]
        return [*outputs, *(y @ y.mT for y in again), F.linear(xs[0], xs[0][0])]


def check_saturation(engine, target):
    layers, shapes = zip(*hardest_layers(), strict=True)
    xs = tuple(0.9 + 0.1 * torch.rand(2, *shape) for shape in shapes)
    q = qfx.quantize(Together(layers), [xs], target=target, effort=0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", f"{engine} computes in float")
        fast = qfx.lower(q, engine=engine)
        found = [sqnr(*pair) for pair in zip(q(*xs), fast(*xs), strict=True)]
    assert min(found[: len(layers)]) > 80
    # Behind a second layer, every value may be one step of 127 off. Saturation is far worse.
    assert min(found) > 42


@pytest.mark.parametrize("target", ["cpu-avx2", "cpu-vnni", "tensorrt"])
def test_the_largest_operands_do_not_saturate(engine, target):
    check_saturation(engine, target)


def test_a_process_without_vnni_or_telemetry_settings(engine):
    """oneDNN can be held to AVX2, so OpenVINO meets saturating kernels on any x86 machine."""
    code = (
        "import os; from tests.engines.test_lowered import check_saturation as check;"
        f"check({engine!r}, 'cpu-vnni'); check({engine!r}, 'cpu-avx2');"
        "import qfx, torch; x = torch.randn(2, 15);"
        "assert qfx.get_target('cpu').name == 'cpu-avx2';"
        f"qfx.lower(qfx.capture(torch.nn.LayerNorm(15), x), engine={engine!r}, strict=True)(x);"
        "print(*(k for k, v in os.environ.items() if 'TELEMETRY' in k and v == '1'))"
    )
    env = {k: v for k, v in os.environ.items() if "TELEMETRY" not in k}
    env["ONEDNN_MAX_CPU_ISA"] = "AVX2"
    run = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert {"openvino": "OPENVINO_TELEMETRY_OPTOUT", "onnxruntime": "ORT_DISABLE"}[
        engine
    ] in run.stdout


def test_a_lowered_module_refuses_a_state_dict(engine):
    a, b = (
        qfx.lower(qfx.quantize(nn.Linear(8, 4), torch.randn(4, 8)), engine=engine) for _ in range(2)
    )
    for outer in (a, nn.Sequential(a)):
        with pytest.raises(qfx.Error, match="cannot load weights"):
            outer.load_state_dict(b.state_dict())


def test_an_empty_slice_does_not_split_the_graph(engine):
    model = Function(lambda x, f: f(torch.cat([x[:, :8] * 2, x[:, 8:]], 1)), nn.Linear(8, 4))
    fast = qfx.lower(qfx.quantize(model, x := torch.randn(16, 8)), engine=engine, strict=True)
    assert sqnr(model(x), fast(x)) > 30 and qfx.inspect(fast).partitions == 1


def test_weights_that_are_not_folded_are_judged_by_their_integers(engine):
    x = torch.randn(8, 64)
    fast = qfx.lower(
        qfx.quantize(nn.Linear(64, 8), x, target="cpu-avx2", fold_weights=False), engine=engine
    )
    assert qfx.inspect(fast).int8_share == qfx.inspect(fast).executed_int8_share == 1


BUSY = """
import os, signal, sys, threading, torch, qfx
model, x = torch.nn.Conv1d(4, 16, 3), torch.randn(8, 4, 2000)
(fast := qfx.lower(qfx.quantize(model, x), engine=sys.argv[1]))(x)
done = False
threading.Thread(target=lambda: [fast(x) for _ in iter(lambda: done, True)]).start()
for _ in range(30):
    if (child := os.fork()) == 0:
        signal.alarm(20)
        fast(x)
        os._exit(0)
    if os.waitpid(child, 0)[1]:
        os._exit(1)
done = True
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_fork_during_another_threads_call_does_not_hang(engine):
    assert subprocess.run([sys.executable, "-c", BUSY, engine]).returncode == 0


GROWS = """
import resource, sys, torch, qfx
from torch import nn
model = nn.Sequential(nn.Conv1d(4, 16, 3), nn.ReLU(), nn.Conv1d(16, 8, 3))
graph, peaks = qfx.quantize(model, [torch.randn(4, 4, n) for n in (9, 20)]), []
fast = qfx.lower(graph, engine=sys.argv[1])
for i in range(1500):
    fast(torch.randn(1 + i % 50, 4, 6 + i // 50))
    peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
print(peaks[-1] - peaks[200])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the unit of memory is Linux's")
def test_memory_does_not_grow_with_the_shapes_seen(engine):
    assert int(subprocess.check_output([sys.executable, "-c", GROWS, engine])) < 30
