"""Keeping data on disk, to go through it many times without holding it in memory."""

import functools
import os
import pickle
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO, Generic, TypeVar

from qfx.errors import Error, summary

T = TypeVar("T")


class NoRoom(Error):
    """The temporary file cannot be written."""


class Unpicklable(Error):
    """An item cannot be written to any file."""


class SpoolFile:
    """An unnamed temporary file, from its first use on. Many spools may share one."""

    @functools.cached_property
    def handle(self) -> IO[bytes]:
        # A buffer would put off the failure of a write until some later read, or `close`.
        file = tempfile.TemporaryFile(prefix="qfx-", buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file


class Spool(Generic[T]):
    """A list whose items are pickled to a temporary file."""

    def __init__(self, file: SpoolFile | None = None) -> None:
        self._file, self._offsets = file or SpoolFile(), list[int]()

    def append(self, item: T) -> None:
        try:
            data = memoryview(pickle.dumps(item))
        except Exception as error:  # Each class refuses in its own way.
            raise Unpicklable(summary(error)) from error
        try:
            offset = self._file.handle.seek(0, os.SEEK_END)
            while data:
                data = data[self._file.handle.write(data) :]
        except OSError as error:
            raise NoRoom(
                f"Cannot spool the data to {tempfile.tempdir or 'a temporary folder'}: "
                f"{error.strerror}. Free some space there, set TMPDIR to a folder that has it, or "
                "use fewer batches."
            ) from error
        self._offsets.append(offset)

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> T:
        with open(self._file.handle.fileno(), "rb", closefd=False) as file:
            file.seek(self._offsets[index])
            return pickle.load(file)  # Only what this object wrote, to an unnamed file.

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))
