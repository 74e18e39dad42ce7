"""The models that the benchmarks share, each with its data."""

import dataclasses
from collections.abc import Callable

import torch
from torch import nn

from bench import data
from bench.coverage.zoo import as_if_trained

Samples = tuple[torch.Tensor, ...]
TOKENS = 64
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class Logits(nn.Module):
    """A Hugging Face classifier as a function of tensors, which every peer can take."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(*inputs).logits


def _timm(name: str) -> nn.Module:
    import timm

    return timm.create_model(name, pretrained=True)


def _mobilenet() -> nn.Module:
    """Random weights, with fitted batch norms: fresh ones give no biases, and tools drop those."""
    import timm

    torch.manual_seed(0)
    model = timm.create_model("mobilenetv2_100")
    return as_if_trained(model, data.images("calibration", step=25)[0])


def _shufflenet() -> nn.Module:
    from torchvision import models

    torch.manual_seed(0)
    return as_if_trained(models.shufflenet_v2_x1_0(), data.images("calibration", step=25)[0])


def _vit() -> nn.Module:
    from transformers import ViTForImageClassification

    return Logits(ViTForImageClassification.from_pretrained("google/vit-base-patch16-224"))


def _distilbert() -> nn.Module:
    from transformers import AutoModelForSequenceClassification

    return Logits(AutoModelForSequenceClassification.from_pretrained(DISTILBERT))


def _images(norm: tuple = data.IMAGENET) -> Callable[[str, int], tuple[Samples, torch.Tensor]]:
    def load(split: str, step: int) -> tuple[Samples, torch.Tensor]:
        pixels, labels = data.images(split, norm, step)
        return (pixels,), labels

    return load


def _sentences(split: str, step: int) -> tuple[Samples, torch.Tensor]:
    from transformers import AutoTokenizer

    texts, labels = data.sentences(split)
    tokens = AutoTokenizer.from_pretrained(DISTILBERT)(
        texts[::step], padding="max_length", max_length=TOKENS, truncation=True, return_tensors="pt"
    )
    return (tokens["input_ids"], tokens["attention_mask"]), labels[::step]


@dataclasses.dataclass(frozen=True)
class Model:
    make: Callable[[], nn.Module]
    load: Callable[[str, int], tuple[Samples, torch.Tensor]]
    transformer: bool = False
    trained: bool = True

    def module(self) -> nn.Module:
        return self.make().eval().requires_grad_(False)


MODELS = {
    "resnet18": Model(lambda: _timm("resnet18.a1_in1k"), _images()),
    "resnet50": Model(lambda: _timm("resnet50.a1_in1k"), _images()),
    "mobilenetv2": Model(_mobilenet, _images(), trained=False),
    "mobilenetv3": Model(lambda: _timm("mobilenetv3_large_100.ra_in1k"), _images()),
    "shufflenet": Model(_shufflenet, _images(), trained=False),
    "vit": Model(_vit, _images(((0.5,) * 3, (0.5,) * 3)), transformer=True),
    "distilbert": Model(_distilbert, _sentences, transformer=True),
}


def batches(samples: Samples, size: int) -> list[Samples]:
    return list(zip(*(x.split(size) for x in samples), strict=True))


def sqnr(expected: torch.Tensor, actual: torch.Tensor) -> float:
    error = (expected.double() - actual.double()).square().sum()
    return float(10 * torch.log10(expected.double().square().sum() / error))
