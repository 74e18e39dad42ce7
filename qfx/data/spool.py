"""Keeping data on disk, to go through it many times without holding it in memory."""

import os
import pickle
import tempfile
import weakref
from typing import IO, Any

from qfx.errors import Error, summary


class NoRoom(Error):
    """The temporary file cannot be written."""


class Unpicklable(Error):
    """An item cannot be written to any file."""


class Spool:
    """Pickles in an unnamed temporary file, which lasts as long as this object."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None

    def write(self, item: Any) -> int:
        """Append an item, and return the offset to read it from."""
        try:
            data = memoryview(pickle.dumps(item))
        except Exception as error:  # Each class refuses in its own way.
            raise Unpicklable(summary(error)) from error
        try:
            if self._file is None:
                # A buffer would put off the failure of a write until some later read, or `close`.
                self._file = tempfile.TemporaryFile(prefix="qfx-", buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            offset = self._file.seek(0, os.SEEK_END)
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise NoRoom(
                f"Cannot spool the data to {tempfile.tempdir or 'a temporary folder'}: "
                f"{error.strerror}. Free some space there, set TMPDIR to a folder that has it, or "
                "use fewer batches."
            ) from error
        return offset

    def read(self, offset: int) -> Any:
        assert self._file is not None
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(offset)
            return pickle.load(file)  # Only what this object wrote, to an unnamed file.
