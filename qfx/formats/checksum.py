"""The checksum of a `.qfx` file, and the checks that make up for version 1's weaker one."""

import hashlib
import json
import re
from pathlib import Path
from typing import IO

import safetensors.torch
import torch

from qfx.formats.limits import MAX_HEADER_BYTES
from qfx.ir.analysis.origin import describe
from qfx.ir.edit import arguments, nodes_in, value_of
from qfx.ir.module import Module
from qfx.ir.numbers import qdq
from qfx.ir.roles import WEIGHTED, role_of

KEY = "qfx.sha256"
BLANK = "0" * 64
"""What stands in the checksum's place while the file is hashed."""

_MISMATCH = "its checksum does not match its contents"


def seal(path: Path) -> None:
    """Replace a file's blank checksum with the SHA-256 of all its bytes."""
    with path.open("r+b") as file:
        place, _, digest = _sum(file)
        file.seek(place)
        file.write(digest)


def check(path: Path) -> None:
    if stated(path, verified=True) is None:
        raise ValueError(_MISMATCH)


def stated(path: Path, *, verified: bool = False) -> bytes | None:
    """A file's checksum. If `verified`, None unless it is right."""
    with path.open("rb") as file:
        if not verified:
            return _head(file)[2][: len(BLANK)]
        _, written, digest = _sum(file)
    return written if written == digest else None


def _head(file: IO[bytes]) -> tuple[bytes, bytes, bytes]:
    """The header, cut before and after the checksum's key."""
    head = file.read(8)
    head += file.read(min(int.from_bytes(head, "little"), MAX_HEADER_BYTES))
    return head.partition(f'"{KEY}":"'.encode())


def _sum(file: IO[bytes]) -> tuple[int, bytes, bytes]:
    """The checksum's offset, its stated value and its right value."""
    before, key, after = _head(file)
    digest = hashlib.sha256(before + key + BLANK.encode() + after[len(BLANK) :])
    while block := file.read(1 << 20):
        digest.update(block)
    return len(before + key), after[: len(BLANK)], digest.hexdigest().encode()


def version_1_sum(text: str, tensors: dict[str, torch.Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for key in sorted(tensors):
        digest.update(tensors[key].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def check_version_1(metadata: dict[str, str], tensors: dict[str, torch.Tensor]) -> None:
    """Its checksum omits the header, so check that too. `tensors` is in the file's order."""
    if metadata.get(KEY) != version_1_sum(metadata["qfx.graph"], tensors):
        raise ValueError(_MISMATCH)
    if len(metadata) != 3 or tensors.keys() != set(map(str, range(len(tensors)))):
        raise ValueError("its header has names that qfx did not write")
    # Safetensors lays tensors out by dtype, so one whose dtype was changed is out of its place.
    stubs = {key: torch.empty(1, dtype=x.dtype) for key, x in tensors.items() if x.numel()}
    data = safetensors.torch.save(stubs)
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    if list(stubs) != sorted(stubs, key=lambda key: header[key]["data_offsets"]):
        raise ValueError("the dtypes in its header are not those that were saved")


def check_version_1_operands(module: Module) -> None:
    """Check what kernels demand of dtypes and shapes, but shape inference does not."""
    for node in module.graph.nodes:
        operands = [value_of(x) for x in nodes_in(node.args)]
        if qdq.is_qdq(node) and "per_channel" in str(node.target):
            x, scale, *zero_point = operands
            fits = scale.is_floating_point() and all(z.dtype != torch.float64 for z in zero_point)
            fits &= all(y.shape == (x.shape[arguments(node)["axis"]],) for y in operands[1:])
        elif role_of(node) in WEIGHTED or str(node.target).endswith("_norm.default"):
            tensors = [x for x in operands if isinstance(x, torch.Tensor)]
            fits = len({x.is_floating_point() for x in tensors}) <= 1
            if rank := re.match(r"aten.conv(?:_transpose)?(\d)d", str(node.target)):
                channels = value_of(node).shape[-1 - int(rank[1])]
                fits &= tensors[1].ndim == int(rank[1]) + 2
                fits &= all(bias.shape == (channels,) for bias in tensors[2:])
        else:
            continue
        if not fits:
            raise ValueError(f"its header gives {describe(node)} a wrong dtype or shape")
