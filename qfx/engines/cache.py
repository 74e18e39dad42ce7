"""Keeping compiled programs on disk, for other processes."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from torch.fx import GraphModule
from torch.fx.node import map_arg

from qfx import __version__
from qfx.converters.table import shape_of
from qfx.errors import Error, warn
from qfx.formats.atomic import PathLike, replacing
from qfx.ir.edit import attribute, value_of

Program = TypeVar("Program")
_log = logging.getLogger(__name__)


def fingerprint(part: GraphModule, *context: object) -> str:
    """A digest of a graph's ops, shapes and weights, and of the `repr` of each context item."""
    digest = hashlib.sha256(repr((__version__, context)).encode())
    index = {node: f"%{i}" for i, node in enumerate(part.graph.nodes)}
    symbols: dict[object, str] = {}
    for node in index:
        example, facts = value_of(node), [node.op, map_arg((node.args, node.kwargs), index.get)]
        if isinstance(example, torch.Tensor):
            facts.append(example.dtype)
            for size in shape_of(example):
                fixed = isinstance(size, int)
                facts.append(size if fixed else symbols.setdefault(size, f"s{len(symbols)}"))
        if node.op == "call_function":
            facts.append(str(node.target))
        elif node.op == "get_attr":
            data = attribute(part, node).detach().cpu().contiguous()
            digest.update(data.as_strided([data.numel()], [1]).view(torch.uint8).numpy().data)
        digest.update(repr(facts).encode())
    return digest.hexdigest()


def cached(
    folder: PathLike,
    key: str,
    build: Callable[[], tuple[Program, bytes]],
    load: Callable[[bytes], Program],
) -> Program:
    """Load the entry for `key`. If it is missing or damaged, build the program and store it.

    An entry is its contents' SHA-256, then the contents. It appears by a rename, so processes that
    share a folder see a whole entry or none, and at worst both compile.
    """
    try:
        path = Path(folder).expanduser() / f"{key}.bin"
        path.parent.mkdir(parents=True, exist_ok=True)
    except (OSError, TypeError) as error:
        raise Error(f"Cannot use {folder} as `cache_dir`: {error}. Name a folder.") from error
    if path.exists():
        try:
            entry = path.read_bytes()
            if hashlib.sha256(entry[32:]).digest() != entry[:32]:
                raise Error("its checksum is wrong")
            return load(entry[32:])
        except (OSError, Error) as error:
            _log.warning("Rebuilding the damaged cache entry %s: %s", path, error)
    program, contents = build()
    try:
        with replacing(path) as draft:
            draft.write_bytes(hashlib.sha256(contents).digest() + contents)
    except Error as error:  # The program took minutes to compile, and is still good.
        warn(f"The compiled program is not cached. {error}")
    return program
