"""The models of the GPU benchmark. Their weights are random, so that it needs no network."""

import dataclasses
from collections.abc import Callable

import torch
from torch import nn

from bench.coverage.zoo import as_if_trained

TOKENS = 128


def _twice(inputs: int, outputs: int) -> nn.Module:
    convs = (nn.Conv2d(n, outputs, 3, padding=1, bias=False) for n in (inputs, outputs))
    return nn.Sequential(*(x for conv in convs for x in (conv, nn.BatchNorm2d(outputs), nn.ReLU())))


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_twice, (3, *widths), widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.up = nn.ModuleList(_twice(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for block in self.down:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([skips.pop(), grow(x)], 1))
        return self.head(x)


class Bert(nn.Module):
    def __init__(self) -> None:
        from transformers import BertConfig, BertModel

        super().__init__()
        self.model = BertModel(BertConfig(), add_pooling_layer=False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """With no mask: the library's own hides nothing, and would slow the peers' attention."""
        return self.model.encoder(self.model.embeddings(ids)).last_hidden_state


def _timm(name: str, **options: object) -> Callable[[], nn.Module]:
    def make() -> nn.Module:
        import timm

        return timm.create_model(name, **options)

    return make


def _images(count: int) -> torch.Tensor:
    return torch.randn(count, 3, 224, 224, device="cuda")


def _tokens(count: int) -> torch.Tensor:
    return torch.randint(30_000, (count, TOKENS), device="cuda")


@dataclasses.dataclass(frozen=True)
class Model:
    make: Callable[[], nn.Module]
    sample: Callable[[int], torch.Tensor] = _images
    transformer: bool = False

    def module(self) -> nn.Module:
        torch.manual_seed(0)
        with torch.device("cuda"):
            return as_if_trained(self.make(), self.sample(8)).requires_grad_(False)

    def calibration(self) -> list[torch.Tensor]:
        return [self.sample(8) for _ in range(4)]


MODELS = {
    "resnet50": Model(_timm("resnet50", zero_init_last=False)),
    "vit": Model(_timm("vit_base_patch16_224"), transformer=True),
    "bert": Model(Bert, _tokens, transformer=True),
    "mobilenetv2": Model(_timm("mobilenetv2_100")),
    "convnext": Model(_timm("convnext_tiny", ls_init_value=0.1)),
    "unet": Model(UNet),
}
