"""Experts are layers: quantized, rounded on their own tokens, counted, saved and lowered."""

import pytest
import torch

import qfx
from qfx.ir.ops.experts import EXPERTS
from tests.models import Experts, sqnr

MIXING = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))


def rows(count):
    """Correlated, so that careful rounding has something to gain."""
    return torch.randn(count, 8) @ MIXING + 0.1 * torch.randn(count, 64)


def test_each_row_gets_the_product_by_the_matrices_that_it_chose():
    x, stack, chosen = torch.randn(6, 1, 4), torch.randn(3, 5, 4), torch.randint(3, (6, 2))
    expected = (stack[chosen] @ x[..., None])[..., 0]
    torch.testing.assert_close(EXPERTS(x, stack.flatten(0, 1), chosen, 3), expected)
    with pytest.raises(IndexError, match="no expert 3"):
        EXPERTS(x, stack.flatten(0, 1), torch.full((6, 2), 3), 3)


@pytest.mark.parametrize(
    "target, precision, least",
    [
        ("cpu", "int8", 35),
        ("cpu-w8", "int8", 35),
        ("cpu-w4", "int4", 15),
        ("gpu-fp8", "float8", 22),
    ],
)
def test_experts_are_quantized_counted_and_saved_and_their_router_is_not(
    target, precision, least, tmp_path
):
    model, x = Experts().eval(), rows(50)
    qfx.save(qfx.quantize(model, rows(64), target=target, effort=0), tmp_path / "a.qfx")
    report = qfx.inspect(graph := qfx.load(tmp_path / "a.qfx"))
    assert sqnr(model(x), graph(x)) > least
    assert report.shares[f"{precision} weights"] == 2 * 2 * 64 * 32 / (2 * 2 * 64 * 32 + 4 * 64)
    assert [(x.name, x.reason) for x in report.in_float] == [("router", "it chooses among experts")]


def test_each_expert_is_rounded_on_its_own_tokens_and_one_without_any_is_reported():
    model, data, x = Experts().eval(), rows(512), rows(200)
    plain, careful = (
        qfx.quantize(model, data, target="cpu-w4", effort=effort) for effort in (0, 1)
    )
    assert sqnr(model(x), careful(x)) > sqnr(model(x), plain(x)) + 4
    assert "the experts [4], which are rounded plainly" in str(qfx.inspect(careful))


@pytest.mark.parametrize("target", ["cpu", "cpu-w8", "cpu-w4"])
@torch.no_grad()
def test_openvino_computes_only_the_chosen_experts_on_their_compressed_weights(target):
    graph = qfx.quantize(Experts(128, 64), torch.randn(16, 128), target=target, effort=0)
    fast = qfx.lower(graph, strict=True)
    for count in (1, 3, 40):
        assert sqnr(graph(x := torch.randn(count, 128)), fast(x)) > 80
    report = qfx.inspect(fast)
    assert report.executed_compressed_share == pytest.approx(1 - report.shares["float"])


@torch.no_grad()
def test_an_engine_without_the_kernel_computes_every_expert_and_says_so():
    graph, x = qfx.quantize(Experts(), rows(16), target="cpu-w8", effort=0), rows(7)
    with pytest.warns(qfx.Warning, match="computes all of them"):
        fast = qfx.lower(graph, engine="onnxruntime", strict=True)
    assert sqnr(graph(x), fast(x)) > 40
