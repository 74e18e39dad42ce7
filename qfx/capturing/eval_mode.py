"""Running the user's model without changing it."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from qfx.ir import private


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run a model in eval mode without gradients, then restore its modes and its buffers."""
    before = [(module, module.training, dict(_buffers(module))) for module in model.modules()]
    copies = {id(buffer): buffer.clone() for buffer in model.buffers()}
    try:
        for module, _, buffers in before:
            module.training = False  # Exported modules refuse `.eval()`.
            _buffers(module).update({k: copies[id(v)] for k, v in buffers.items() if v is not None})
        with torch.no_grad():
            yield
    finally:
        for module, training, buffers in before:
            module.training = training
            _buffers(module).clear()
            _buffers(module).update(buffers)


def _buffers(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return private.members_of(module)[1]
