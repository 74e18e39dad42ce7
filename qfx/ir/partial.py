"""A model that still runs its own Python, with graphs in place of some submodules."""

import copy
from collections.abc import Callable, Mapping
from typing import NoReturn

import torch
from torch import Tensor, nn

from qfx.errors import Error, summary
from qfx.ir import private
from qfx.ir.private import uncompiled
from qfx.ir.types import Anything


class Partial(nn.Module):
    """What `qfx.quantize(…, partial=True)` returns for a model that cannot be captured whole.

    Only a submodule's `forward` is replaced. It keeps its class, attributes and float weights,
    since the code around it may read those.

    Attributes:
        model: A copy of the model, in eval mode.
        left_out: Why each module whose own code still runs in PyTorch does, by its path.
        float_multiply_adds: Those that this code did on the first calibration batch.
        describe: If its library can build the model from plain data, what gives that data. Its
            parts' float weights are then `hollow`.
    """

    def __init__(
        self,
        model: nn.Module,
        parts: Mapping[str, nn.Module],
        left_out: dict[str, str],
        float_multiply_adds: int,
        describe: Callable[[nn.Module], object] | None = None,
    ) -> None:
        super().__init__()
        self.describe = describe
        self.model, self.left_out, self.float_multiply_adds = model, left_out, float_multiply_adds
        self._paths, self._parts = tuple(parts), nn.ModuleList(parts.values())
        for path, part in parts.items():
            module = model.get_submodule(path)
            module.__dict__["forward"] = part
            private.clear_hooks(module)  # The graph was captured with the hooks in it.
        self.training = False

    @property
    def parts(self) -> dict[str, nn.Module]:
        """The graph, or the lowered module, that runs in place of each submodule."""
        return dict(zip(self._paths, self._parts, strict=True))

    def forward(self, *args: object, **kwargs: object) -> Anything:
        return self.model(*args, **kwargs)

    def __getattr__(self, name: str) -> Anything:
        """It has the model's other attributes, such as `generate` and `config`."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "model" or name.startswith("__"):
                raise
            return getattr(self.model, name)

    def __setattr__(self, name: str, value: Anything) -> None:
        model = private.members_of(self)[2].get("model") if name not in vars(self) else None
        settings = name.endswith("config") and hasattr(model, name)
        setattr(model, name, value) if settings else super().__setattr__(name, value)

    def save_pretrained(self, *_: object, **__: object) -> NoReturn:
        """The model's own would write weights that the graphs have replaced."""
        raise Error("A model in parts cannot be written as a checkpoint. Use `qfx.save`.")

    def map(self, function: Callable[[nn.Module], nn.Module]) -> "Partial":
        """A copy with `function(part)` in place of each part."""
        shared = {id(x): x for x in self.model.parameters() if is_hollow(x)}
        return copy.deepcopy(self, shared | {id(part): function(part) for part in self._parts})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Partial":
        def keeping(x: Tensor) -> Tensor:
            return fn(x[(0,) * x.ndim]).expand(x.shape) if is_hollow(x) else fn(x)

        return super()._apply(keeping, recurse)

    def train(self, mode: bool = True) -> "Partial":
        """Like a graph, it always computes as in eval mode."""
        return self


def hollow(x: Tensor, device: torch.device | None = None) -> Tensor:
    """Its shape and dtype in no memory. Code that reads its values gets NaN."""
    filling = torch.nan if x.is_floating_point() else 0
    return torch.full((), filling, dtype=x.dtype, device=device or x.device).expand(x.shape)


def is_hollow(x: Tensor) -> bool:
    return x.numel() > 1 and not any(x.stride())


def copy_of(model: nn.Module) -> nn.Module:
    """The copy of a user's model that a `Partial` changes."""
    try:
        return copy.deepcopy(uncompiled(model)).eval().requires_grad_(False)
    except Exception as error:  # Each class refuses in its own way.
        raise Error(
            f"`partial=True` works on a copy of the model, but `copy.deepcopy` fails: "
            f"{summary(error)} Remove the attribute that cannot be copied."
        ) from error
