"""NVIDIA's two packages of TensorRT, which have one API, and their log."""

import contextlib
import functools
import importlib.util
import logging
from collections.abc import Iterator
from types import ModuleType

import torch

from qfx.errors import Error, require
from qfx.ir.types import Handle

_PACKAGES = ("tensorrt", "tensorrt-rtx")
_RENAMED_LEVELS = {"INTERNAL_ERROR": "CRITICAL", "VERBOSE": "DEBUG"}
_log = logging.getLogger("qfx.tensorrt")
_listeners: dict[int, list[str]] = {}


def has_gpu() -> bool:
    """PyTorch for ROCm calls AMD's GPUs "cuda" too."""
    return torch.version.cuda is not None and torch.cuda.is_available()


def load(package: str | None = None) -> ModuleType:
    """A package's module. If both are installed, `tensorrt` is the default where it can build."""
    if package not in (None, *_PACKAGES):
        raise Error(f"TensorRT's `package` is one of {list(_PACKAGES)}, not {package!r}.")
    if package is None:
        order = _PACKAGES if has_gpu() else _PACKAGES[::-1]
        installed = [name for name in order if importlib.util.find_spec(name.replace("-", "_"))]
        package = (installed or order)[0]
    trt = require(package.replace("-", "_"), "The tensorrt engine", package)
    if package == "tensorrt" and int(trt.__version__.split(".")[0]) < 10:
        raise Error(f"qfx needs TensorRT 10 or later, not {trt.__version__}. Upgrade it.")
    return trt


def has_float32_scales(trt: ModuleType) -> bool:
    """Before TensorRT 10.13, a scale has the type of the tensor that it scales."""
    return trt.__name__ != "tensorrt" or _version(trt) >= (10, 13)


def is_early_rtx(trt: ModuleType) -> bool:
    """Before 1.7, `tensorrt-rtx` has no int8 conv, and runs float32 as TF32 whatever it is told."""
    return trt.__name__ != "tensorrt" and _version(trt) < (1, 7)


def refuses(trt: ModuleType, device: torch.device) -> bool:
    """From 1.7, `tensorrt-rtx` does not run on an H100."""
    late = trt.__name__ != "tensorrt" and not is_early_rtx(trt)
    return late and device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)


def _version(trt: ModuleType) -> tuple[int, ...]:
    return tuple(map(int, trt.__version__.split(".")[:2]))


@functools.cache
def logger(trt: ModuleType) -> Handle:
    """TensorRT keeps using the first logger that it is given, so this one is never freed."""

    base: Handle = trt.ILogger

    class Logger(base):
        def log(self, severity: Handle, message: str) -> None:
            level = getattr(logging, _RENAMED_LEVELS.get(severity.name, severity.name))
            if level >= logging.ERROR:
                for messages in list(_listeners.values()):
                    messages.append(message)
            _log.log(level, "%s", message)

    return Logger()


class Errors(list[str]):
    def __str__(self) -> str:
        """The first is the cause, and the others follow from it."""
        return " ".join(self[0].split()).rstrip(".") if self else "the reason is in TensorRT's log"


@contextlib.contextmanager
def errors() -> Iterator[Errors]:
    """Collect the errors that are logged meanwhile. A failed call itself only returns None."""
    messages = Errors()
    _listeners[id(messages)] = messages
    try:
        yield messages
    finally:
        del _listeners[id(messages)]


def new_builder(trt: ModuleType) -> Handle:
    with errors() as reasons:
        try:
            return trt.Builder(logger(trt))
        except TypeError as error:  # How the bindings report a constructor that failed.
            raise Error(
                f"{trt.__name__} could not start: {reasons}. The `tensorrt` package needs an "
                "NVIDIA GPU even to build. To write an engine without one, `pip install "
                "tensorrt-rtx`."
            ) from error
