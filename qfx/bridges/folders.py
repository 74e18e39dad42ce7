"""The formats that are folders. Their libraries are imported only when one is used."""

from collections.abc import Callable, Mapping
from pathlib import Path

from qfx.bridges import NOTE
from qfx.bridges.entry import check_transformers
from qfx.errors import Error, require
from qfx.formats.atomic import PathLike
from qfx.ir.module import Module
from qfx.ir.state import State
from qfx.ir.types import Anything

CHECKPOINT = "compressed-tensors"
_OPTIONS = {
    CHECKPOINT: ["tokenizer", "verify", "kv_cache", "max_shard_size"],
    "openvino-genai": ["tokenizer", "verify"],
    "onnxruntime-genai": ["tokenizer", "verify"],
}


def writer(format: str, options: Mapping[str, Anything]) -> Callable[[Module, PathLike], None]:
    """A wrong name or option, or a missing library, is an error before any work."""
    if format not in _OPTIONS:
        raise Error(f"There is no format {format!r}. Use one of: {', '.join(_OPTIONS)}.")
    if unknown := sorted(options.keys() - _OPTIONS[format]):
        raise Error(f"{format} has no option {unknown[0]!r}. Its options are: {_OPTIONS[format]}.")
    if format == CHECKPOINT:
        require("compressed_tensors", "A checkpoint", CHECKPOINT)

    def write(graph: Module, folder: PathLike) -> None:
        if NOTE not in State(graph).notes or not graph.signature.interface:
            raise Error(f"{format} is for models of transformers. Export this one to a file.")
        if format == CHECKPOINT:
            graph.save_pretrained(folder, **options)
        else:
            from qfx.bridges.transformers import genai

            genai.export(graph, folder, format, **options)

    return write


def load(folder: Path) -> Module:
    require("compressed_tensors", "Reading a checkpoint", CHECKPOINT)
    check_transformers()
    from qfx.bridges.checkpoints import load as checkpoint

    return checkpoint.load(folder)
