"""The backends are one implementation, tested here on the CPU's engine."""

import copy
import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import qfx
from qfx.engines import Lowered
from qfx.engines.dynamo import backends
from qfx.engines.migraphx import binding as migraphx_c
from tests.models import Function, images, residual, sqnr


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def programs(monkeypatch):
    """Weak references to the programs that the backend makes."""
    made = []

    class Recorded(Lowered):
        def __init__(self, *args):
            super().__init__(*args)
            made.append(weakref.ref(self))

    monkeypatch.setattr(backends, "Lowered", Recorded)
    return made


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="qfx", dynamic=dynamic, options={"strict": True} | options)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def linear():
    return Function(lambda x, layer: layer(x).relu(), nn.Linear(4, 3))


def test_a_quantized_graph_is_one_program_and_follows_load_state_dict(programs):
    model, [x] = residual(), images(1)
    graph = qfx.quantize(model, images())
    fast = compiled(graph)
    with torch.enable_grad():
        assert torch.equal(fast(x), qfx.lower(graph)(x))
    assert [len(program().plan.parts) for program in programs] == [1]
    other = qfx.quantize(residual(), [2 * x for x in images()])
    graph.load_state_dict(other.state_dict())
    assert sqnr(other(x), fast(x)) > 35
    with pytest.raises(qfx.Error, match="has shape"):
        fast(x[:, :2])


@pytest.mark.parametrize("wrap", [lambda graph: graph, nn.Sequential], ids=["alone", "nested"])
def test_new_activation_scales_reach_a_compiled_graph(wrap):
    graph, [x] = qfx.quantize(residual(), images()), images(1)
    fast = compiled(wrap(graph))
    fast(x)
    other = qfx.quantize(residual(), [2 * x for x in images()])
    graph.load_state_dict(other.state_dict())
    assert torch.equal(fast(x), qfx.lower(other)(x))
    assert torch.equal(copy.deepcopy(graph)(x), other(x))


def test_new_batch_sizes_share_a_capture(programs):
    model = linear()
    fast = compiled(model)
    for batch in (2, 3, 1, 4, 5, 6, 7, 8, 2):
        x = torch.randn(batch, 4)
        close(fast(x), model(x))
    assert len(programs) == 3  # Dynamo's graphs: for 2, for any size, and for 1.


def test_numbers_that_vary_are_never_stale():
    def function(x, count, factor):
        return x[:, :count] * factor, x.shape[0] + count

    fast = compiled(function, dynamic=True)
    for batch, count, factor in [(3, 2, 0.5), (4, 2, 0.5), (3, 4, 0.5), (3, 4, 1.5)]:
        x = torch.randn(batch, 6)
        close(fast(x, count, factor), function(x, count, factor))


def test_graph_breaks_and_several_outputs(programs):
    def function(x, a, b):
        y = a(x)
        y = b(y) if x.sum() > 0 else -y
        return {"y": y, "both": (y + x, y.mean())}

    model = Function(function, nn.Linear(4, 4), nn.Linear(4, 4))
    fast = compiled(model)
    for x in (torch.rand(2, 4), -torch.rand(2, 4)):
        close(fast(x), model(x))
    assert len(programs) == 3


def _writes_input(x):
    x[:, 0] += 1
    return x.mul_(2), x + 1


def _writes_view_of_input(x):
    row = x.unbind(0)[1]
    torch._dynamo.graph_break()
    return row.add_(1) * 2


def _writes_view_of_result(x):
    y = x.t() * 2
    flat = y.t().view(-1)
    torch._dynamo.graph_break()
    flat[:3] = 0
    torch._dynamo.graph_break()
    return y + 1


def _reads_nothing(x):
    ones = torch.ones(4) * 2
    torch._dynamo.graph_break()
    return x + ones.add_(1)


def _switches_modes(x):
    with torch.no_grad():
        y = x * 2
    with torch.inference_mode():
        return y + 1


@pytest.mark.parametrize(
    "function",
    [_writes_input, _writes_view_of_input, _writes_view_of_result, _reads_nothing, _switches_modes],
)
def test_effects_are_those_of_eager_mode(function):
    fast = compiled(function)
    for _ in range(2):
        ours = torch.randn(3, 4)
        theirs = ours.clone()
        with torch.enable_grad():
            close(fast(ours), function(theirs))
            assert torch.is_grad_enabled()
        close(ours, theirs)


def test_writing_to_one_of_two_overlapping_inputs_is_left_to_pytorch():
    def function(a, b):
        return a.add_(1) + b

    x = torch.zeros(4)
    with pytest.warns(qfx.Warning, match="PyTorch, not openvino, .* share their memory"):
        assert compiled(function, strict=False)(x[:3], x[1:]).tolist() == [2, 2, 1]
    with pytest.raises(qfx.Error, match="share their memory"):
        compiled(function)(x[:3], x[1:])


def test_instances_of_one_class_keep_their_own_programs_while_they_live(programs):
    models, x = [linear() for _ in range(3)], torch.randn(2, 4)
    for model in models * 2:
        close(compiled(model)(x), model(x))
    assert len(programs) == 3
    del models[1]
    gc.collect()
    gc.collect()
    assert [program() is None for program in programs] == [False, True, False]


def _step(model, **options):
    with torch.enable_grad():
        model(torch.randn(8, 4)).sum().backward()
    torch.optim.Adam(model.parameters(), lr=0.5, **options).step()


def _swap_twice(model):
    """The second new tensor is likely to get the address that the first one freed."""
    for _ in range(2):
        model.part0.weight.data = model.part0.weight.data * 2


CHANGES = {
    "load": lambda model: model.load_state_dict(linear().state_dict()),
    "assign": lambda model: model.load_state_dict(linear().state_dict(), assign=True),
    "step": _step,
    "fused_step": lambda model: _step(model, fused=True),
    "new_data": _swap_twice,
    "through_data": lambda model: model.part0.bias.data.add_(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights_are_never_stale(change):
    model, x = linear(), torch.randn(8, 4)
    fast = compiled(model)
    before = fast(x)
    CHANGES[change](model)
    close(fast(x), model(x))
    assert not torch.allclose(before, model(x))


def test_running_statistics_are_never_stale():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval(), torch.randn(8, 4)
    fast = compiled(model, dynamic=True)
    fast(x)
    model.train()(x + 3)
    model.eval()
    close(fast(x), model(x))


class Counter(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.in_place, self.layer = in_place, nn.Linear(4, 4)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.total = self.total.add_(x[0]) if self.in_place else self.total + x[0]
        return self.layer(x) + self.total


@pytest.mark.parametrize("in_place", [True, False])
def test_state_in_a_buffer_is_kept_without_a_program_for_each_call(in_place, programs):
    model = Counter(in_place)
    eager, fast = copy.deepcopy(model), compiled(model)
    for x in torch.randn(8, 2, 4):
        close(fast(x), eager(x))
    close(model.total, eager.total)
    assert len(programs) <= 3


def test_inference_mode():
    with torch.inference_mode():
        model, x = linear(), torch.randn(2, 4)
        close(compiled(model)(x), model(x))


def test_threads_share_one_program(programs):
    model, batches = linear().requires_grad_(False), torch.randn(16, 2, 4)
    fast = compiled(model)
    with torch.enable_grad():
        fast(batches[0])
    with ThreadPoolExecutor(4) as pool:
        close(torch.stack(list(pool.map(fast, batches))), model(batches))
    assert len(programs) == 1


def test_what_stays_in_pytorch_is_reported_by_its_name_or_refused():
    model = nn.Sequential(linear(), Function(lambda x: x.lgamma() + 1))
    x = torch.randn(2, 4)
    with pytest.warns(qfx.Warning, match=r"PyTorch, not openvino, runs '1' \(lgamma\)"):
        close(compiled(model, strict=False)(x), model(x))
    with pytest.raises(qfx.Error, match=r"cannot run .*lgamma"):
        compiled(model)(x)


@pytest.mark.parametrize(
    ("context", "arguments", "message"),
    [
        (torch.enable_grad, {}, "needs gradients"),
        (lambda: torch.autocast("cpu"), {}, "autocast"),
        (torch.no_grad, {"options": {"thread": 1}}, "no option 'thread'"),
        (torch.no_grad, {"mode": "max-autotune"}, "no mode"),
    ],
)
def test_errors_reach_the_user_even_where_dynamo_suppresses_them(context, arguments, message):
    fast = torch.compile(linear(), backend="qfx", **arguments)
    with torch._dynamo.config.patch(suppress_errors=True), context():
        for _ in range(2):
            with pytest.raises(qfx.Error, match=message):
                fast(torch.randn(2, 4))


def test_the_backends_need_no_import():
    script = """
import sys, torch
assert {"qfx", "qfx_migraphx", "qfx_tensorrt"} <= set(torch.compiler.list_backends())
assert torch.compile(lambda x: x + 1, backend="qfx")(torch.ones(2)).tolist() == [2, 2]
assert "openvino" in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_missing_library_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(migraphx_c, "_NAME", "libmigraphx_absent.so")
    migraphx_c.library.cache_clear()
    with pytest.raises(qfx.Error, match="apt install migraphx"):
        torch.compile(linear(), backend="qfx_migraphx")(torch.randn(2, 4))
