"""A model that is being drawn, one line of source at a time."""

import copy
from collections.abc import Callable
from typing import TypeVar

import torch
from hypothesis import strategies as st
from torch import nn

from qfx.ir.types import Anything

T = TypeVar("T")
IMPORTS = "import torch\nimport torch.nn.functional as F\nfrom torch import nn"


class Draft:
    """What a layer's function draws its attributes from, and adds its modules to.

    Each line is run as it is written, so the shapes are PyTorch's own. Axis 0 is the batch.
    """

    def __init__(self, draw: st.DrawFn, shape: tuple[int, ...]) -> None:
        self._draw = draw
        self.attributes: dict[str, str] = {}
        self.lines: dict[str, str] = {}
        self.tensors = {"x": torch.zeros(2, *shape)}
        self._self = nn.Module()

    def integer(self, low: int, high: int) -> int:
        return self._draw(st.integers(low, high))

    def choice(self, *options: T) -> T:
        """A failure shrinks towards the first option."""
        return options[self.integer(0, len(options) - 1)]

    def flag(self) -> bool:
        return self.choice(False, True)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.tensors[name].shape)

    def tensor(self, fits: Callable[[tuple[int, ...]], bool] = lambda _: True) -> str:
        """The name of an earlier tensor with a shape that fits, usually a recent one."""
        names = [
            name for name in reversed(self.tensors) if name[0] == "x" and fits(self.shape(name))
        ]
        return self.choice(names[0], names[0], *names)

    def attribute(self, source: str) -> str:
        """Make a module or a parameter in `__init__`, and return what `forward` calls it."""
        name = f"m{len(self.attributes)}"
        self.attributes[name] = source
        value = self._evaluate(source)
        setattr(self._self, name, value.eval() if isinstance(value, nn.Module) else value)
        return f"self.{name}"

    def line(self, expression: str, *, private: bool = False) -> str:
        """Compute a tensor in `forward`, and return its name. No layer picks a private one."""
        name = f"{'t' if private else 'x'}{len(self.lines) + 1}"
        self.lines[name] = expression
        self.tensors[name] = self._evaluate(expression)
        return name

    def takes(self, shape: tuple[int, ...]) -> bool:
        """Whether the model so far runs on samples of another shape, and keeps the batch axis."""
        other = copy.copy(self)
        other.tensors = {"x": torch.zeros(2, *shape)}
        try:
            for name, expression in self.lines.items():
                other.tensors[name] = other._evaluate(expression)
        except (RuntimeError, AssertionError, ValueError):
            return False
        return all(len(x) == 2 for x in other.tensors.values())

    def _evaluate(self, source: str) -> Anything:
        scope = {"torch": torch, "nn": nn, "F": nn.functional, "self": self._self}
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return eval(source, scope | self.tensors)

    def source(self) -> str:
        """The class `Model`. It returns every tensor that no later line reads."""
        expressions = self.lines.values()
        read = {name for line in expressions for name in compile(line, "", "eval").co_names}
        indent = "\n" + " " * 8
        return (
            "class Model(nn.Module):\n    def __init__(self):\n        super().__init__()"
            + "".join(f"{indent}self.{name} = {code}" for name, code in self.attributes.items())
            + "\n\n    def forward(self, x):"
            + "".join(f"{indent}{name} = {code}" for name, code in self.lines.items())
            + f"{indent}return {', '.join(name for name in self.lines if name not in read)}"
        )
