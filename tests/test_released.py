"""A program that was written against a released version keeps working."""

import json
from pathlib import Path

import pytest

from tests import public

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


def breaks(old, new):
    """How a call that fitted the old parameters could fail on the new ones, or mean otherwise."""
    now = {name: (at, kind, default) for at, (name, kind, default) in enumerate(new)}
    for at, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            yield from [] if kind in [p[1] for p in new] else [f"*{name} is gone"]
        elif name not in now:
            yield f"{name} is gone"
        elif kind != "KEYWORD_ONLY" and now[name][:2] != (at, kind):
            yield f"{name} has moved"
        elif default not in ("required", now[name][2]):
            yield f"{name} has another default"
    for name, kind, default in new:
        if (
            default == "required"
            and not kind.startswith("VAR_")
            and name not in [p[0] for p in old]
        ):
            yield f"{name} is new, and required"


def test_every_released_name_is_there_and_takes_the_same_calls():
    current = public.names()
    assert [path for path in RELEASED if path not in current] == []
    signatures = {path: old for path, old in RELEASED.items() if old}
    assert [
        (p, why) for p, old in signatures.items() for why in breaks(old, current[p] or [])
    ] == []


@pytest.mark.parametrize(
    "new",
    [lambda a: 0, lambda b, a=1: 0, lambda a, b=2: 0, lambda a, *, b=1: 0, lambda a, b=1, *, c: 0],
)
def test_each_kind_of_break_is_noticed(new):
    assert list(breaks(public.parameters(lambda a, b=1: 0), public.parameters(new)))
