"""A line on standard error that says what a long command is doing."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator

from tqdm import tqdm

from qfx.errors import progress

_DELAY = 2.0


class _Line(logging.Handler):
    """A terminal gets one line that changes, and a pipe a new line now and then."""

    def __init__(self) -> None:
        super().__init__()
        options = {"bar_format": "qfx: {desc} [{elapsed}]", "leave": False, "miniters": 0}
        self.bar = tqdm(file=sys.stderr, delay=_DELAY, mininterval=0, disable=None, **options)
        self._last = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        if not self.bar.disable:
            self.bar.set_description_str(record.getMessage(), refresh=False)
            self.bar.update()
        elif time.monotonic() - self._last >= _DELAY:
            print(f"qfx: {record.getMessage()}", file=sys.stderr)
            self._last = time.monotonic()


@contextlib.contextmanager
def shown() -> Iterator[None]:
    line, level = _Line(), progress.level
    progress.addHandler(line)
    progress.setLevel(logging.INFO)
    try:
        yield
    finally:
        progress.removeHandler(line)
        progress.setLevel(level)
        line.bar.close()
