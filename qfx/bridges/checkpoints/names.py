"""Where a checkpoint has the rows of a model's matrices. Each expert has its own entry there."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from qfx.ir.types import Anything


class Piece(NamedTuple):
    """The module of this `path` in a checkpoint has these `rows` of one of the model's weights."""

    path: str
    rows: Tensor


def pieces_of(model: Anything, keys: Collection[str]) -> dict[str, list[Piece]]:
    """For those of the weights that a checkpoint holds as matrices of their own rows.

    The library's conversion is run on two columns that number each weight's rows.
    """
    shapes = {key: model.get_parameter(key).shape[:-1] for key in keys if _has_rows(model, key)}
    probes = {
        key: torch.stack([torch.arange(shape.numel()), torch.full([shape.numel()], -1 - i)], 1)
        for i, (key, shape) in enumerate(shapes.items())
    }
    probes = {key: x.unflatten(0, shapes[key]) for key, x in probes.items()}
    names, found = list(shapes), dict[str, list[Piece]]()
    for name, x in revert_weight_conversion(model, probes).items():
        plain = name.endswith(".weight") and x.shape[1:] == (2,) and x[0, 1] < 0
        if plain and bool((x[:, 1] == x[0, 1]).all()):
            piece = Piece(name.removesuffix(".weight"), x[:, 0])
            found.setdefault(names[-1 - int(x[0, 1])], []).append(piece)
    counts = {key: sum(len(x.rows) for x in own) for key, own in found.items()}
    return {key: own for key, own in found.items() if counts[key] == shapes[key].numel()}


def _has_rows(model: nn.Module, key: str) -> bool:
    module = model.get_submodule(key.rpartition(".")[0])
    return isinstance(module, nn.Linear | nn.Embedding) or (
        getattr(module, "is_transposed", None) is False and key.endswith("_proj")
    )
