"""A shape rule for recurrent layers. PyTorch's own runs every step, and so fixes the length."""

from collections.abc import Sequence

import torch
from torch import Tensor

aten = torch.ops.aten
RECURRENT = {
    "lstm": aten.lstm.input,
    "gru": aten.gru.input,
    "rnn_tanh": aten.rnn_tanh.input,
    "rnn_relu": aten.rnn_relu.input,
}


def empty_results(x: Tensor, state: Tensor | Sequence[Tensor], *options: float) -> list[Tensor]:
    """Takes a recurrent op's arguments, of which the last but one is `bidirectional`."""
    states = [state] if isinstance(state, Tensor) else state
    width = states[0].shape[-1] * (2 if options[-2] else 1)
    return [x.new_empty(*x.shape[:-1], width), *(part.new_empty(part.shape) for part in states)]
