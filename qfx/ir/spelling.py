"""Telling a misspelt name from a new one."""

import difflib
from collections.abc import Iterable


def nearest(name: str, known: Iterable[str], cutoff: float = 0.8) -> str | None:
    """The known name that differs only a little, or only in case or in the order of its letters."""
    name, known = name.lower(), sorted(known)
    shuffled = [other for other in known if sorted(other) == sorted(name)]
    return next(iter(shuffled or difflib.get_close_matches(name, known, 1, cutoff)), None)


def suggestion(name: str, known: Iterable[str]) -> str:
    known = sorted(known)
    near = nearest(name, known, 0.6)
    return f"Did you mean {near!r}?" if near else f"Use one of: {', '.join(known)}."
