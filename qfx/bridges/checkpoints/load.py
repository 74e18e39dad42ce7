"""A checkpoint as a Q/DQ graph."""

from pathlib import Path

import torch

from qfx.bridges.checkpoints import layers
from qfx.bridges.checkpoints.read import read
from qfx.bridges.checkpoints.schemes import unreadable
from qfx.bridges.transformers import capture
from qfx.data.calls import Call
from qfx.ir.module import Module
from qfx.ir.verify import verify
from qfx.ir.weights import own, storages_of
from qfx.passes import Canonicalize
from qfx.passes.pipeline import apply


def load(folder: Path) -> Module:
    model, found = read(folder)
    if model.main_input_name != "input_ids":
        raise unreadable(f"its model takes {model.main_input_name}, and not tokens")
    ids = torch.arange(3, 19).view(2, 8)
    example: dict[str, object] = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    example |= {"decoder_input_ids": ids[:, :5].clone()} if model.config.is_encoder_decoder else {}
    graph = apply([Canonicalize()], capture(model, Call((), example), {}), in_place=True)
    layers.insert(graph, model, found)
    verify(graph)
    return own(graph, storages_of(model))
