"""The `qfx` command. This file only parses, so that `--help` does not wait for PyTorch."""

import argparse
import contextlib
import json
import math
import sys
import warnings
from collections.abc import Sequence

from qfx import __version__
from qfx.errors import Error

_MODEL = (
    "a timm or torchvision name (timm:NAME or torchvision:NAME to choose), module:callable, "
    "a Hugging Face OWNER/NAME or folder, which may be in compressed-tensors, "
    "or a .pt2, .onnx or .qfx file"
)
_DATA = "a folder of images, a .txt file, a .npy or .npz file, or a folder of those"
_OUTPUT = "a .qfx, .pt2, .onnx, .mxr or .engine file, or with --format a folder"
_FORMATS = ("compressed-tensors", "openvino-genai", "onnxruntime-genai")
_ENGINE = "openvino, onnxruntime, triton, migraphx or tensorrt; by default the target's"


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, value


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="qfx", description="Post-training quantization for PyTorch."
    )
    parser.add_argument("--version", action="version", version=f"qfx {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=purpose, description=purpose)
        add = own.add_argument
        add("model", help=_MODEL)
        add("--json", action="store_true", help="print the result as JSON")
        add("--weights", metavar="FILE", help="a state dict for the float model, or 'random'")
        add("--dtype", choices=("float32", "bfloat16", "float16"), help="of a Hugging Face model")
        if name in ("quantize", "evaluate"):
            add("data", help=_DATA)
            add("--samples", type=_positive, metavar="N", help="use only N, spread over the data")
            add("--tokenizer", metavar="NAME", help="for text, in place of the float model's own")
            add("--max-tokens", type=_positive, default=512, metavar="N", help="in each sample")
            add("--mean", type=float, nargs="+", help="for images, in place of the model's own")
            add("--std", type=float, nargs="+", help="for images, in place of the model's own")
        add("--image-size", type=_positive, metavar="N", help="in place of the model's own")
        if name != "inspect":
            add("--batch-size", type=_positive, metavar="N")
        if name != "quantize":
            add("--engine", help=_ENGINE)
            add("--provider", help="an ONNX Runtime execution provider, such as VitisAI")
            add("--provider-option", type=_pair, action="append", default=[], metavar="KEY=VALUE")
            add("--threads", type=_positive, metavar="N")
        if name in ("evaluate", "benchmark"):
            add("--reference", metavar="MODEL", help="the float model to compare with")
        return own

    add = command("quantize", "Calibrate a model on data, and save it quantized.").add_argument
    add("-o", "--output", required=True, metavar="PATH", help=_OUTPUT)
    add("--format", choices=_FORMATS, help="write a folder for a server, with the tokenizer")
    add("--kv-cache", action="store_true", help="give a checkpoint scales for an FP8 cache")
    add("--target", default="cpu", help="cpu (the default), migraphx, tensorrt, ryzenai, …")
    add("--effort", type=int, choices=(0, 1, 2), default=1, help="how hard to recover accuracy")
    add("--exclude", action="append", default=[], metavar="GLOB", help="a module to keep in float")
    add("--min-sqnr", type=float, metavar="DB", help="keep layers in float until this is met")
    purpose = "Measure a model's accuracy or perplexity, and its agreement with a reference."
    add = command("evaluate", purpose).add_argument
    add("--labels", metavar="FILE", help="by default they come from folder and file names")
    add("--report", metavar="FILE", help="write an HTML report; needs --reference")
    command("benchmark", "Measure a model's latency on an engine.")
    command("inspect", "Show what is in int8, what stayed in float or in PyTorch, and why.")
    return parser


def _finite(item: object) -> object:
    """JSON has no infinity, which is the SQNR of equal outputs."""
    if isinstance(item, dict):
        return {key: _finite(value) for key, value in item.items()}
    return None if isinstance(item, float) and not math.isfinite(item) else item


def _show(text: str) -> None:
    try:
        print(text, flush=True)
    except OSError as error:
        with contextlib.suppress(OSError):
            sys.stdout.close()  # Or Python would try again on exit, and fail with a traceback.
        raise Error(f"Cannot print the result: {error.strerror}. Send it elsewhere.") from error


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        # Whatever a model or a library prints must not get into the result.
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = lambda text, *_: print(f"qfx: warning: {text}", file=sys.stderr)
            from qfx.cli import commands, progress

            with progress.shown():
                facts, text = getattr(commands, options.command)(options)
        _show(json.dumps(_finite(facts), indent=2) if options.json else text)
    except (Error, OSError) as error:
        print(f"qfx: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("qfx: interrupted", file=sys.stderr)
        return 130
    return 0
