"""The public protocol, as its page in the manual presents it."""

import re
from pathlib import Path

import pytest
import torch

import qfx
from qfx.converters import Builder
from qfx.converters.table import CONVERTERS
from qfx.engines import Engine
from tests.models import Function

PAGE = (Path(__file__).parents[2] / "docs" / "builder.md").read_text(encoding="utf-8")
[OP] = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.parametrize("cls", [Builder, Engine])
def test_the_page_names_every_member(cls):
    members = [name for name in vars(cls) if not name.startswith("_")]
    assert [name for name in members if not re.search(rf"[`.]{name}[`(]", PAGE)] == []


def test_the_pages_converter_gives_an_engine_the_op(monkeypatch):
    monkeypatch.setitem(CONVERTERS, torch.ops.aten.expm1.default, None)  # Undone afterwards.
    exec(OP, {})
    x = torch.randn(2, 3)
    lowered = qfx.lower(qfx.capture(Function(torch.expm1), x), strict=True)
    torch.testing.assert_close(lowered(x), x.expm1())


@pytest.mark.parametrize("name, meant", [("mat_mul", "matmul"), ("quantise", "quantize")])
def test_a_builders_misspelt_primitive_is_named_where_it_is_missed(name, meant):
    mine = type("Mine", (Builder,), {name: lambda self, *args: None})()
    with pytest.raises(qfx.converters.Unsupported, match=f"no {meant} .*`{name}`"):
        getattr(mine, meant)(None, None)


def test_a_builders_helper_may_have_any_name():
    class Mine(Builder):
        def sizes(self, x):
            return x.shape

        def reshape(self, x, shape):
            return self.sizes(x)

    assert Mine().reshape(torch.zeros(2, 3), [6]) == (2, 3)


@pytest.mark.parametrize(
    "convert, meant",
    [
        (lambda net, x: net.unary("sine", x), "sin"),
        (lambda net, x: net.binary("mull", x, 2), "mul"),
        (lambda net, x: net.reduce("maen", x, [0]), "mean"),
        (lambda net, x: net.unray("sin", x), "unary"),
        (lambda net, x: net.emit(net.builder.soft_max, x.shape, x, 0), "softmax"),
        (lambda net, x: net.fused(net.builder.activation, x.shape, "hard_swish", x), "hardswish"),
    ],
)
def test_a_converters_misspelt_primitive_is_refused(monkeypatch, convert, meant):
    monkeypatch.setitem(CONVERTERS, torch.ops.aten.expm1.default, convert)
    x = torch.randn(2, 3)
    with pytest.raises(qfx.Error, match=f"Did you mean '{meant}'"):
        qfx.lower(qfx.capture(Function(torch.expm1), x))(x)


@pytest.mark.parametrize("name, meant", [("exmp1", "expm1"), ("add.tensor", "Tensor")])
def test_a_converter_for_a_misspelt_op_is_refused(name, meant):
    with pytest.raises(qfx.Error, match=f"Did you mean '{meant}'"):
        qfx.converters.converter(name)(print)
