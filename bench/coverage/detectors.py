"""torchvision's SSDlite and Faster R-CNN: quantized, saved, loaded and lowered.

python -m bench.coverage.detectors [--weights FOLDER] [NAME …]

Boxes from random weights have nearly equal scores, so their agreement would mean nothing. Each
detector gets timm's pretrained MobileNetV3, frozen, and its other layers learn to find photographs
pasted on a blurred one. `--weights` keeps what they learn for the next run.
"""

import argparse
import functools
import statistics
import tempfile
import warnings
from pathlib import Path

import timm
import torch
from torch import nn
from torchvision import models, ops
from torchvision.models import detection
from torchvision.transforms import v2

import qfx
from bench import data
from qfx.engines.timing import interleaved

SIDE, SURE, SAME = 320, 0.5, 0.5


def ssdlite():
    """As `ssdlite320_mobilenet_v3_large` builds it around a pretrained backbone."""
    norm = functools.partial(nn.BatchNorm2d, eps=1e-3, momentum=0.03)
    backbone = detection.ssdlite._mobilenet_extractor(pretrained(), 0, norm)
    anchors = detection.anchor_utils.DefaultBoxGenerator([[2, 3]] * 6, 0.2, 0.95)
    widths = detection._utils.retrieve_out_channels(backbone, (SIDE, SIDE))
    head = detection.ssdlite.SSDLiteHead(widths, anchors.num_anchors_per_location(), 2, norm)
    limits = {"score_thresh": 0.001, "nms_thresh": 0.55}
    limits |= {"detections_per_img": 300, "topk_candidates": 300}
    model = detection.ssd.SSD(backbone, anchors, (SIDE, SIDE), 2, head=head, **limits)
    return model, backbone.features


def faster_rcnn():
    model = detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone=None,
        num_classes=2,
        box_batch_size_per_image=32,
        rpn_post_nms_top_n_train=100,
    )
    for name, layer in pretrained().features.named_children():
        model.backbone.body[name] = layer
    return model, model.backbone.body


DETECTORS = {"ssdlite": ssdlite, "faster_rcnn": faster_rcnn}


def pretrained():
    """timm's weights in torchvision's classes, which hold the same tensors in the same order."""
    model = models.mobilenet_v3_large(norm_layer=nn.BatchNorm2d)
    theirs = timm.create_model("mobilenetv3_large_100.ra_in1k", pretrained=True).state_dict()
    state = model.features.state_dict()
    model.features.load_state_dict(dict(zip(state, theirs.values(), strict=False)))
    return model


def scene(photographs):
    """One to three photographs on a blurred one, and their boxes."""
    ground, *others = photographs[torch.randint(len(photographs), (int(torch.randint(2, 5, ())),))]
    picture, boxes = v2.Resize(SIDE)(v2.Resize(8)(ground)), torch.zeros(0, 4)
    for photograph in others:
        width, height = torch.randint(80, 180, (2,)).tolist()
        x, y = (int(torch.randint(SIDE - n, ())) for n in (width, height))
        box = torch.tensor([[x, y, x + width, y + height]]).float()
        if not ops.box_iou(box, boxes).any():
            picture[:, y : y + height, x : x + width] = v2.Resize((height, width))(photograph)
            boxes = torch.cat([boxes, box])
    return picture, {"boxes": boxes, "labels": torch.ones(len(boxes), dtype=torch.long)}


def train(model, frozen, photographs, steps):
    model.train()
    frozen.eval().requires_grad_(False)
    learning = [x for x in model.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(learning, fused=True)
    rate = 4e-3 if isinstance(model, detection.ssd.SSD) else 4e-4
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, steps, pct_start=0.1)
    for _ in range(steps):
        pictures, truths = zip(*(scene(photographs) for _ in range(4)), strict=True)
        optimizer.zero_grad()
        sum(model(list(pictures), list(truths)).values()).backward()
        optimizer.step()
        schedule.step()


def average_precision(truths, results):
    """At an overlap of `SAME`. Each true box counts for the surest box that finds it."""
    found = []
    for truth, result in zip(truths, results, strict=True):
        overlaps = ops.box_iou(result["boxes"], truth["boxes"])
        for row, score in zip(overlaps, result["scores"].tolist(), strict=True):
            found.append((score, hit := bool(row.max() >= SAME)))
            if hit:
                overlaps[:, row.argmax()] = 0
    hits = torch.tensor([hit for _, hit in sorted(found, reverse=True)])
    precision = hits.cumsum(0) / torch.arange(1, len(hits) + 1)
    return float(precision[hits].sum()) / sum(len(truth["boxes"]) for truth in truths)


def overlaps_with(expected, results):
    """For each box that the float model is sure of, its overlap with the nearest such of ours."""
    best = []
    for pair in zip(expected, results, strict=True):
        overlaps = ops.box_iou(*(x["boxes"][x["scores"] > SURE] for x in pair))
        best.append(nn.functional.pad(overlaps, (0, 1)).amax(1))
    return torch.cat(best)


@torch.no_grad()
def rows(name, model, photographs, options):
    torch.manual_seed(1)
    calibration = [([scene(photographs)[0]],) for _ in range(32)]
    unseen = data.images("eval", ((0,) * 3, (1,) * 3), 2)[0]
    pictures, truths = zip(*(scene(unseen) for _ in range(options.pictures)), strict=True)
    quantized = qfx.quantize(model, calibration, partial=True, effort=options.effort)
    with tempfile.TemporaryDirectory() as folder:
        qfx.save(quantized, path := Path(folder) / "detector.qfx")
        loaded = qfx.load(path, DETECTORS[name]()[0])
    torch.testing.assert_close(loaded([pictures[0]]), quantized([pictures[0]]), rtol=0, atol=0)
    contenders = {"float": model} | {x: qfx.lower(loaded, engine=x) for x in options.engines}
    results = {key: [m([x])[0] for x in pictures] for key, m in contenders.items()}
    calls = {key: functools.partial(m, [pictures[0]]) for key, m in contenders.items()}
    times = {k: statistics.median(x) for k, x in interleaved(calls, rounds=5, seconds=0.4).items()}
    for key, module in contenders.items():
        overlaps = overlaps_with(results["float"], results[key])
        share = 0 if module is model else qfx.inspect(module).executed_int8_share
        yield (
            f"| {name} | {key} | {share:.0%} | {average_precision(truths, results[key]):.3f} | "
            f"{(overlaps >= SAME).float().mean():.1%} of {len(overlaps)} | "
            f"{overlaps.median():.3f} | {times[key] * 1e3:.1f} ms, "
            f"{times['float'] / times[key]:.2f}× |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(DETECTORS))
    parser.add_argument("--weights", type=Path, help="a folder for the trained weights")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--pictures", type=int, default=40)
    parser.add_argument("--effort", type=int, default=1)
    parser.add_argument("--engines", nargs="*", default=["openvino", "onnxruntime"])
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "The float weights in", qfx.Warning)  # The copy is untrained.
    photographs = data.images("calibration", ((0,) * 3, (1,) * 3))[0]
    print(f"| | | int8 | AP50 | boxes kept | median IoU | latency |\n{'| --- ' * 7}|")
    for name in options.names or DETECTORS:
        torch.manual_seed(0)
        model, frozen = DETECTORS[name]()
        file = options.weights and options.weights / f"{name}.pt"
        if file and file.exists():
            model.load_state_dict(torch.load(file))
        else:
            train(model, frozen, photographs, options.steps)
            if file:
                file.parent.mkdir(parents=True, exist_ok=True)
                torch.save(model.state_dict(), file)
        for row in rows(name, model.eval(), photographs, options):
            print(row, flush=True)


if __name__ == "__main__":
    main()
