"""What a short run of training with quantization wins back, on images that it never saw.

python -m bench.accuracy.training
.ci/migraphx python -m bench.accuracy.training --engines openvino onnxruntime migraphx tensorrt

The model learns its own float logits on crops of the calibration images, so it needs no labels.
"""

import argparse
import copy
import warnings

import timm
import torch
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e
from torchvision.transforms import v2

import qfx
from bench import data
from bench.models import sqnr

BATCH = 8


def prepared(model, pictures, target):
    """A graph to train, with its ranges found and its batch norms' statistics frozen."""
    any_batch = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(
        copy.deepcopy(model).train(), (pictures[:BATCH],), dynamic_shapes=any_batch
    )
    graph = move_exported_model_to_eval(prepare_qat_pt2e(program.module(), qfx.Quantizer(target)))
    with torch.no_grad():
        for batch in pictures.split(BATCH):
            graph(batch)
    return graph


def train(graph, model, pictures, options):
    crop = v2.Compose([v2.RandomResizedCrop(options.side, (0.35, 1)), v2.RandomHorizontalFlip()])
    optimizer = torch.optim.Adam(graph.parameters(), options.rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    for _ in range(options.steps):
        x = torch.stack([crop(one) for one in pictures[torch.randperm(len(pictures))[:BATCH]]])
        with torch.no_grad():
            expected = model(x)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(graph(x), expected).backward()
        optimizer.step()
        schedule.step()


def engine_named(name):
    """Without a GPU, MIGraphX runs on its reference target, and TensorRT's network is read back."""
    if name in ("openvino", "onnxruntime") or torch.cuda.is_available():
        return name
    from tests.testing.engines import engines_for

    return engines_for(name)[0]


@torch.no_grad()
def logits(module, pictures):
    return torch.cat([module(batch) for batch in pictures.split(10)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="mobilenetv3_large_100.ra_in1k", help="timm's name")
    parser.add_argument("--target", default="tensorrt")
    parser.add_argument("--side", type=int, default=160, help="of the images, in pixels")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rate", type=float, default=3e-5)
    parser.add_argument("--engines", nargs="*", default=["openvino", "onnxruntime"])
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*computes in float", qfx.Warning)
    torch.manual_seed(0)
    model = timm.create_model(options.model, pretrained=True).eval()
    pictures, (new, labels) = data.images("calibration")[0], data.images("eval")
    calibration, new = (v2.Resize(options.side)(x) for x in (pictures, new))
    expected = logits(model, new)

    def report(title, graph):
        found = logits(qfx.lower(graph, engine="onnxruntime", strict=True), new)
        top1, same = ((found.argmax(1) == x).float().mean() for x in (labels, expected.argmax(1)))
        print(f"| {title} | {top1:.1%} | {same:.1%} | {sqnr(expected, found):.1f} dB |", flush=True)

    print(f"| | top-1 | agreement | SQNR |\n{'| --- ' * 4}|")
    print(f"| float | {(expected.argmax(1) == labels).float().mean():.1%} | | |")
    for effort in (0, 1):
        batches = calibration.split(BATCH)
        graph = qfx.quantize(model, batches, target=options.target, effort=effort)
        report(f"`effort={effort}`", graph)
    graph = prepared(model, calibration, options.target)
    report("before training", move_exported_model_to_eval(convert_pt2e(copy.deepcopy(graph))))
    train(graph, model, pictures, options)
    trained = move_exported_model_to_eval(convert_pt2e(graph))
    report(f"after {options.steps} steps", trained)
    for name in options.engines:
        few = new[:1]  # MIGraphX's reference target is slow.
        lowered = qfx.lower(trained, engine=engine_named(name), strict=True)
        noise = sqnr(logits(trained, few), logits(lowered, few))
        print(f"{name}: {qfx.inspect(lowered).partitions} part, {noise:.1f} dB from the graph")


if __name__ == "__main__":
    main()
