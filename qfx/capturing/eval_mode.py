"""Running the user's model without changing it."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run a model in eval mode without gradients, then restore its modes and its buffers."""
    before = [(module, module.training, dict(module._buffers)) for module in model.modules()]
    copies = {id(buffer): buffer.clone() for buffer in model.buffers()}
    try:
        for module, _, buffers in before:
            module.training = False  # Exported modules refuse `.eval()`.
            module._buffers.update({k: copies[id(v)] for k, v in buffers.items() if v is not None})
        with torch.no_grad():
            yield
    finally:
        for module, training, buffers in before:
            module.training = training
            module._buffers.clear()
            module._buffers.update(buffers)
