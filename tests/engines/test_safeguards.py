"""NaN, indices out of range and large integers. The oracle is PyTorch's own arithmetic."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qfx
from qfx.engines.safeguards import integers
from qfx.ir.analysis.origin import op_name
from tests.models import Function, images, residual, sqnr
from tests.testing.engines import TARGETS, DynamicOpenVINO, engines_for

pytestmark = pytest.mark.usefixtures("no_gradients")
ON_CPU = pytest.mark.parametrize("engine", ["openvino", "onnxruntime", DynamicOpenVINO()], ids=repr)


@pytest.mark.parametrize("target", TARGETS)
def test_nan_comes_out_in_its_own_sample_from_the_graph_and_every_engine(target):
    graph, [x] = qfx.quantize(residual(), images(), target=target), images(1)
    clean, x[1, 2, 3, 4] = graph(x), torch.nan
    for run in (graph, *(qfx.lower(graph, engine=engine) for engine in engines_for(target))):
        y = run(x)
        assert y[1].isnan().all() and sqnr(clean[[0, 2, 3]], y[[0, 2, 3]]) > 40


def test_nan_comes_out_of_a_compiled_graph():
    graph, x = qfx.quantize(nn.Linear(8, 4), torch.randn(16, 8)), torch.randn(3, 8)
    x[2, 0] = torch.nan
    assert torch.compile(graph, backend="qfx")(x)[2].isnan().all()


def test_a_relu_in_float_does_not_lose_nan():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4)), torch.randn(3, 8)
    fast, x[2, 0] = qfx.lower(qfx.quantize(model, x, target="cpu-w8")), torch.nan
    assert torch.equal(fast(x).isnan(), model(x).isnan())


def test_nan_that_the_model_fills_in_stays_on_the_engine(monkeypatch):
    model = Function(lambda x, y, f: f(x.nan_to_num() + y), nn.Linear(8, 4))
    x, y = torch.randn(2, 16, 8)
    fast = qfx.lower(qfx.quantize(model, [(x, y)]), strict=True)
    x[0, 0] = torch.nan
    monkeypatch.setattr("qfx.engines.safeguards.run", None)
    assert sqnr(model(x, y), fast(x, y)) > 30


INDEXING = {
    "shifted": lambda ids, table, x: table(ids + 2),
    "summed": lambda ids, table, x: table(ids.cumsum(1) // 6),
    "gather": lambda ids, table, x: x[0].expand(ids.shape[0], -1).gather(1, ids),
    "index": lambda ids, table, x: x[ids],
    "index_select": lambda ids, table, x: x.index_select(1, ids[0]),
    "scatter": lambda ids, table, x: x[0].repeat(ids.shape[0], 1).scatter(1, ids, 1.0),
    "bag": lambda ids, table, x: F.embedding_bag(ids * 1, table.weight),
}


@ON_CPU
@pytest.mark.parametrize("name", INDEXING)
def test_an_index_out_of_range_is_an_error_and_the_next_call_is_right(name, engine):
    model = Function(INDEXING[name], nn.Embedding(20, 4), torch.randn(20, 20))
    ids = torch.randint(10, 18, (4, 6))
    fast = qfx.lower(qfx.capture(model, ids), engine=engine)
    torch.testing.assert_close(fast(ids), model(ids))
    for bad in (ids + 15, ids - 50, ids + 2**32):
        with pytest.raises(qfx.Error, match=r"20 rows|out of .*(range|bounds)"):
            fast(bad)
    torch.testing.assert_close(fast(ids), model(ids))


@ON_CPU
def test_more_tokens_than_a_table_has_positions_is_an_error(engine):
    def forward(x, table, last):
        return last(x + table(torch.arange(x.shape[1])))

    model = Function(forward, nn.Embedding(8, 16), nn.Linear(16, 4))
    graph = qfx.quantize(model, [torch.randn(4, n, 16) for n in (3, 8)])
    (fast := qfx.lower(graph, engine=engine, strict=True))(torch.randn(2, 8, 16))
    with pytest.raises(qfx.Error, match="8 rows, but got indices from 0 to 8"):
        fast(torch.randn(2, 9, 16))


ARITHMETIC = {
    "remainder": lambda x: x % 100,
    "hash": lambda x: (x * 2654435761 + 7) % 97,
    "square": lambda x: (x // 2**12) ** 2 % 89,
    "difference": lambda x: x[:, 1:] - x[:, :-1],
    "hours": lambda x: x // 3600 % 24,
    "equal": lambda x: (x == x.flip(1)).long(),
    "sum": lambda x: (x % 2**20).cumsum(1).sum(1) % 7,
    "peak": lambda x: x.amax(1) % 10,
    "from floats": lambda x: (x.float() * 64).long() % 1000,
    "wrapping": lambda x: x.int() * 31 % 13,
}


@pytest.mark.filterwarnings("ignore:PyTorch, not openvino, runs .* integers may pass:qfx.Warning")
@ON_CPU
@pytest.mark.parametrize("name", ARITHMETIC)
def test_integers_are_exact_after_small_ones_have_passed_the_check(name, engine):
    fast = qfx.lower(
        qfx.capture(Function(ARITHMETIC[name]), torch.ones(4, 40).long()), engine=engine
    )
    for high in (50, 60, 70, 2**23, 2**31, 2**40, 50):
        x = torch.randint(high - 40, high, (2 + high % 3, 40))
        assert torch.equal(fast(x), ARITHMETIC[name](x))


def test_only_the_large_integers_leave_the_engine_and_that_is_said():
    model = Function(lambda x, table, f: f(table(x % 100)), nn.Embedding(100, 16), nn.Linear(16, 4))
    graph = qfx.quantize(model, torch.randint(1000, (16, 4)))
    fast, x = qfx.lower(graph), torch.randint(2**31, 2**40, (16, 4))
    assert not qfx.inspect(fast).in_pytorch
    with pytest.warns(qfx.Warning, match=r"remainder.*integers may pass 2²⁴"):
        assert sqnr(graph(x), fast(x)) > 40
    assert qfx.inspect(fast).executed_int8_share == 1


def test_an_engine_that_holds_integers_as_floats_keeps_masks_and_loses_arithmetic():
    def forward(ids, mask):
        return ids * 3 % 7, (mask[:, None] != 0) & mask[..., None].bool(), mask.float()

    graph = qfx.capture(Function(forward), (torch.ones(2, 3).long(), torch.ones(2, 3).long()))
    qfx.passes.Canonicalize()(graph)
    found = integers.at_risk(graph, [torch.int64], (), as_floats=True)
    assert list(map(op_name, found)) == ["mul", "remainder"]
