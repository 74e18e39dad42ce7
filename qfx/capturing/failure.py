"""Saying in a few lines why a model cannot be captured: where, the cause and the remedy."""

import contextlib
import inspect
import logging
import sysconfig
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from qfx.errors import Error, summary

LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]), "<")
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))

# A phrase in PyTorch's error, what it means, and what to do.
_ON_VALUES = (
    "Python needs a tensor's values there, for a branch, a loop or a number",
    "Keep the values in tensors, as `torch.where` and `torch.cond` do",
)
_AS_ARRAY = (
    "it takes a tensor's data out of PyTorch, as `.numpy()` does",
    "Compute that with PyTorch's ops",
)
_CAUSES = {
    "GuardOnDataDependentSymNode": _ON_VALUES,
    "DataDependentOutputException": _ON_VALUES,
    ".numpy()": _AS_ARRAY,
    "data pointer": _AS_ARRAY,
    "Constraints violated": (
        "its code fixes the size of an axis that `dynamic_shapes` names",
        "Leave that axis out of `dynamic_shapes`",
    ),
}


class CaptureError(Error):
    """The model runs, but no graph can stand in for it."""

    @staticmethod
    def of(place: str, cause: str, remedy: str) -> "CaptureError":
        return CaptureError(
            f"The model cannot be captured{place}: {cause}\n{remedy}, or pass `partial=True` to "
            "`qfx.quantize`, which quantizes the submodules that can be captured."
        )


def explain(error: BaseException, model: nn.Module) -> CaptureError:
    """Our error for one of export's."""
    quoted = summary(error)
    for phrase, (cause, remedy) in _CAUSES.items():
        if phrase in quoted:
            return CaptureError.of(where(model, error), f"{cause} ({type(error).__name__})", remedy)
    remedy = "Rewrite that with PyTorch's ops on tensors, which `torch.export` can follow"
    return CaptureError.of(where(model, error), quoted, remedy)


def where(model: nn.Module, error: BaseException | None = None) -> str:
    """The user's last line, and the line of a library that it led to. Or else `forward` itself."""
    frames = traceback.extract_tb(error.__traceback__) if error else []
    # Dynamo, which traces the branches of `torch.cond`, keeps the frames that it was reading.
    frames = [*frames, *(getattr(error, "real_stack", None) or ())]
    frames = [frame for frame in frames if not frame.filename.startswith(LIBRARIES)]
    own = [frame for frame in frames if not frame.filename.startswith(_INSTALLED)]
    shown = own[-1:] + (frames[-1:] if own[-1:] != frames[-1:] else [])
    places = [f"{f.filename}, line {f.lineno} (`{(f.line or '')[:200]}`)" for f in shown]
    code = getattr(inspect.unwrap(model.forward), "__code__", None)
    if not places and code and not code.co_filename.startswith(LIBRARIES):
        places = [f"{code.co_filename}, line {code.co_firstlineno} (`{code.co_name}`)"]
    return f" at {', which leads to '.join(places)}" if places else ""


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """PyTorch logs each failure of a trace, which would bury our message. Only in this thread."""
    thread, loggers = threading.get_ident(), dict(logging.root.manager.loggerDict)
    theirs = (x for name, x in loggers.items() if name.partition(".")[0] == "torch")
    handlers = {handler for logger in theirs for handler in getattr(logger, "handlers", ())}

    def is_others(record: logging.LogRecord) -> bool:
        return record.thread != thread

    try:
        for handler in handlers:
            handler.addFilter(is_others)
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_others)
