"""What qfx raises, warns with, and logs its progress to."""

import contextlib
import contextvars
import importlib
import logging
import warnings
from collections.abc import Iterator
from types import ModuleType

progress = logging.getLogger("qfx.progress")
"""At the level INFO, it gets the name of each long step as that starts."""
_muted = contextvars.ContextVar("muted", default=False)


class Error(Exception):
    """A problem that is the user's to fix. The message names the cause and the remedy."""


class Unsupported(Error):
    """What an imported model asks of qfx while it runs, which is no fault of the data."""


class EngineFailure(Error):
    """An engine could not compile or run a valid part. PyTorch runs it, with a warning."""


class Warning(UserWarning):
    """The result is right, but slower or less general than the user may expect."""


def warn(message: str) -> None:
    if not _muted.get():
        warnings.warn(message, Warning, stacklevel=3)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """No warning from a trial, or from work that repeats what has warned. Only in this thread."""
    token = _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(token)


def require(module: str, purpose: str, install: str | None = None) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Error(
            f"{purpose} needs {module}, which could not be imported ({error}). "
            f"Install it with `pip install {install or module}`."
        ) from error


def summary(error: BaseException) -> str:
    """The first line of someone else's exception, to quote in one of ours."""
    line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {line[:400]}"
