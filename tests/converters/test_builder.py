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
