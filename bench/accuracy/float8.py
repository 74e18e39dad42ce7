"""Pretrained models in FP8: accuracy, and how much of each the GPU engines take in FP8.

    .ci/migraphx python -m bench.accuracy.float8

It needs no GPU. Accuracy is that of the Q/DQ graph in PyTorch.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from torch.fx import GraphModule

import qfx
from bench.models import MODELS, batches, sqnr
from tests.engines import migraphx_library, tensorrt_engines, tensorrt_interpreter


def on_migraphx(graph: GraphModule) -> str:
    """The products that `simplify_qdq` makes quantized ones of."""
    products = migraphx_library.products(graph)
    return f"{sum(n for name, n in products.items() if name.startswith('quant_'))} products"


def on_tensorrt(graph: GraphModule) -> str:
    """The products on two DQs of FP8, and the size of the engine that is built of them."""
    layers, count = list(tensorrt_interpreter.layers(tensorrt_engines.network_of(graph))), 0
    in_fp8 = {
        layer.get_output(0).name
        for kind, layer in layers
        if kind == "DEQUANTIZE" and layer.get_input(0).dtype.name == "FP8"
    }
    for kind, layer in layers:
        operands = tensorrt_interpreter.operands(layer)[:2]
        count += kind in ("CONVOLUTION", "MATRIX_MULTIPLY") and all(
            x is not None and x.name in in_fp8 for x in operands
        )
    with tempfile.TemporaryDirectory() as folder:
        qfx.export(graph, path := Path(folder, "model.engine"))
        return f"{count} products, in an engine of {path.stat().st_size / 1e6:.0f} MB"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["resnet50", "vit", "distilbert"])
    parser.add_argument("--samples", type=int, default=32, help="to calibrate, and to evaluate")
    options = parser.parse_args()
    print("| | target | SQNR, dB | same top-1 | multiply-adds in FP8 | the engine makes |")
    print("| --- " * 6 + "|")
    for name in options.models:
        model, splits = MODELS[name].module(), []
        for split in ("calibration", "eval"):
            step = max(len(MODELS[name].load(split, 1)[1]) // options.samples, 1)
            splits.append(batches(MODELS[name].load(split, step)[0], 4))
        expected = torch.cat([model(*batch) for batch in splits[1]])
        for target, lowered in (("migraphx-fp8", on_migraphx), ("tensorrt-fp8", on_tensorrt)):
            graph = qfx.quantize(model, splits[0], target=target)
            actual, report = torch.cat([graph(*batch) for batch in splits[1]]), qfx.inspect(graph)
            same = f"{int((actual.argmax(1) == expected.argmax(1)).sum())} of {len(actual)}"
            layers = sum(layer.precision == "float8" for layer in report.layers)
            share = f"{report.shares['float8']:.1%}, in {layers} layers"
            cells = name, target, f"{sqnr(expected, actual):.1f}", same, share, lowered(graph)
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
