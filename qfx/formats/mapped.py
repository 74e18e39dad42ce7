"""Noticing that a file was written to while a graph reads its weights from it."""

import os
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from qfx.errors import Error
from qfx.formats import checksum


class MappedFile:
    """A file may be replaced, as `save` does, or deleted. Writing into it would change weights."""

    def __init__(self, path: Path, tensors: Iterable[Tensor]) -> None:
        self._path, self._sum = os.path.realpath(path), checksum.stated(path)
        self._storages = [StorageWeakRef(x.untyped_storage()) for x in tensors]
        self._seen = os.stat(self._path)

    def __call__(self) -> None:
        try:
            now = os.stat(self._path)
        except OSError:
            return
        if now.st_mtime_ns == self._seen.st_mtime_ns or not os.path.samestat(now, self._seen):
            return
        in_use = not all(storage.expired() for storage in self._storages)
        if in_use and checksum.stated(Path(self._path), verified=True) != self._sum:
            raise Error(
                f"{self._path} was overwritten, and this graph reads its weights from that file. "
                "Load it again. To keep a graph, replace the file as `mv` does, and not as `cp`."
            )
        self._seen = now

    def __deepcopy__(self, memo: object) -> None:
        """A copy of the graph has its own weights."""
        self()
