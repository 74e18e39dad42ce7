"""The kernels that MIGraphX would launch on a GPU, and the bytes that they write, without a GPU.

.ci/migraphx python -m bench.gpu.launches [MODEL ...]

The count stops before the MLIR fusion, which only ROCm's own build has.
Weights are random, since no fusion depends on them.
"""

import argparse
import dataclasses
import tempfile
from pathlib import Path

import torch
import torchvision
from torch import nn
from torch.fx import GraphModule

import qfx
from bench.coverage.zoo import as_if_trained
from bench.models import TOKENS, Logits, Samples
from tests.engines.migraphx_library import fused

MODELS = ("resnet50", "mobilenet_v2", "vit", "distilbert")
_VIEWS = {"reshape", "reshape_lazy", "flatten", "squeeze", "unsqueeze", "transpose", "slice"}
_VIEWS |= {"step", "broadcast", "multibroadcast", "get_tuple_elem", "identity"}


@dataclasses.dataclass(frozen=True)
class Kernel:
    op: str
    bytes: int
    type: str
    fused: tuple[str, ...]


def kernels(listing: str) -> list[Kernel]:
    """From a line for each instruction: its op, its result's bytes and type, and the ops in it."""
    rows = map(str.split, listing.splitlines())
    return [
        Kernel(op, int(size), kind, tuple(fused))
        for op, size, kind, *fused in rows
        if not op.startswith("@") and op not in _VIEWS
    ]


def load(name: str) -> tuple[nn.Module, Samples]:
    """ViT-B/16, DistilBERT, or one of torchvision's classifiers, with a batch of 1."""
    import transformers

    torch.manual_seed(0)
    sample: Samples = (torch.randn(1, 3, 224, 224),)
    if name == "vit":
        model = Logits(transformers.ViTForImageClassification(transformers.ViTConfig()))
    elif name == "distilbert":
        config = transformers.DistilBertConfig()
        model = Logits(transformers.DistilBertForSequenceClassification(config))
        sample = torch.randint(1000, (1, TOKENS)), (torch.arange(TOKENS) < 50).long()[None]
    else:
        model = as_if_trained(torchvision.models.get_model(name), torch.randn(2, 3, 224, 224))
    return with_biases(model), sample


@torch.no_grad()
def with_biases(model: nn.Module) -> nn.Module:
    """A fresh model adds zeros and multiplies by ones, and MIGraphX would drop those ops."""
    for vector in (x for x in model.parameters() if x.ndim == 1):
        vector.add_(0.05 * torch.randn_like(vector))
    return model.eval()


def count(graph: GraphModule, precision: str = "float16") -> list[Kernel]:
    with tempfile.TemporaryDirectory() as folder:
        qfx.export(graph, path := Path(folder, "model.mxr"), precision=precision)
        return kernels(fused(path))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="vit, distilbert, torchvision's")
    parser.add_argument("--list", action="store_true", help="print every kernel too")
    args = parser.parse_args()
    print("| | Launches, float16 | int8 | MB between kernels, float16 | int8 |")
    print("| --- " * 5 + "|")
    for name in args.models:
        model, sample = load(name)
        half = count(qfx.capture(model, sample))
        int8 = count(qfx.quantize(model, [sample], target="migraphx", effort=0))
        sizes = (f"{sum(kernel.bytes for kernel in found) / 1e6:.1f}" for found in (half, int8))
        print("|", " | ".join(map(str, [name, len(half), len(int8), *sizes])), "|", flush=True)
        for kernel in half + int8 if args.list else ():
            print("   ", kernel.op, kernel.bytes, kernel.type, *kernel.fused, flush=True)


if __name__ == "__main__":
    main()
