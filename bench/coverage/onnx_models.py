"""The importer on shrunken vision and text models, as each of PyTorch's exporters writes them.

python -m bench.coverage.onnx_models [NAME …]

Each file is captured on two batches, and compared with ONNX Runtime on a third.
"""

import argparse
import contextlib
import functools
import io
import tempfile
import warnings
from pathlib import Path

import onnxruntime
import torch
from torch import nn

import qfx
from bench.coverage import zoo
from bench.models import sqnr
from qfx.capturing.varying import with_capture
from qfx.data.batches import Batches
from qfx.formats.onnx_import import import_onnx
from qfx.ir.calls.tree import tensors_in

_SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {
    "BertModel": _SIZES | {"intermediate_size": 64},
    "RobertaModel": _SIZES | {"intermediate_size": 64},
    "LlamaForCausalLM": _SIZES | {"intermediate_size": 64, "num_key_value_heads": 1},
    "T5EncoderModel": {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2},
}


def _text(name, small):
    return zoo._hub(small, name, "", vocab_size=50, **TEXT[name]), zoo._sentences(small, "")


MODELS = zoo.ARCHITECTURES | {name: functools.partial(_text, name) for name in TEXT}


class First(nn.Module):
    """A model as a function from tensors to its first result."""

    def __init__(self, model, keys):
        super().__init__()
        self.model, self.keys = model, keys
        if hasattr(getattr(model, "config", None), "use_cache"):
            model.config.use_cache = False

    def forward(self, *xs):
        named = dict(zip(self.keys, xs, strict=False))
        return tensors_in(self.model(**named) if named else self.model(*xs))[0]


def exported(name, path, dynamo):
    """Write the model, with the axes that vary as dynamic ones, and return its batches."""
    torch.manual_seed(0)
    model, data = MODELS[name](True)
    keys = list(data[0]) if isinstance(data[0], dict) else []
    data = [tuple(x.values()) if keys else (x,) for x in data]
    axes = [
        [i for i, n in enumerate(a.shape) if n != b.shape[i]]
        for a, b in zip(*data[:2], strict=True)
    ]
    names = [f"x{i}" for i in range(len(axes))]
    if dynamo:
        varying = {
            "dynamic_shapes": (tuple(dict.fromkeys(x, torch.export.Dim.AUTO) for x in axes),)
        }
    else:
        varying = {"dynamic_axes": dict(zip(names, axes, strict=True))}
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        module = First(model, keys).eval()
        torch.onnx.export(module, data[0], path, input_names=names, dynamo=dynamo, **varying)
    return data


@torch.no_grad()
def agreement(path, data):
    """The SQNR of the captured file against ONNX Runtime, on the last batch."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options)
    given = {x.name: data[-1][int(x.name[1:])].numpy() for x in session.get_inputs()}
    model = import_onnx(path)
    graph = with_capture(model, Batches(data[:-1], model), None, lambda graph: graph)
    return sqnr(torch.from_numpy(session.run(None, given)[0]), graph(*data[-1]))


def _cell(name, dynamo):
    with tempfile.TemporaryDirectory() as folder:
        try:
            data = exported(name, path := Path(folder) / "model.onnx", dynamo)
        except Exception as error:
            return f"PyTorch cannot export it ({type(error).__name__})"
        try:
            return f"{agreement(path, data):.0f} dB"
        except qfx.Error as error:
            return " ".join(str(error).split())[:400]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    warnings.simplefilter("ignore", qfx.Warning)
    print("| | `dynamo=False` | `dynamo=True` |\n| --- | --- | --- |")
    for name in parser.parse_args().names or MODELS:
        print(f"| {name} | {_cell(name, False)} | {_cell(name, True)} |", flush=True)


if __name__ == "__main__":
    main()
