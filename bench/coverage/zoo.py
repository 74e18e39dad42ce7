"""Real architectures, unedited, each with batches. The last batch is not for calibrating.

`load(name)` gives the full-size model on real data, and `load(name, small=True)` a shrunken one
with random weights on noise, which needs no download.
"""

import functools
from typing import Any

import torch
from torch import nn

from bench import data

Loaded = tuple[nn.Module, list[Any]]

# One of each family, with the smallest side that it takes.
TORCHVISION = {
    "alexnet": 64,
    "convnext_tiny": 32,
    "densenet121": 32,
    "efficientnet_b0": 32,
    "efficientnet_v2_s": 32,
    "googlenet": 32,
    "inception_v3": 75,
    "maxvit_t": 224,
    "mnasnet1_0": 32,
    "mobilenet_v2": 32,
    "mobilenet_v3_large": 32,
    "regnet_y_400mf": 128,
    "resnet18": 32,
    "resnext50_32x4d": 32,
    "shufflenet_v2_x1_0": 32,
    "squeezenet1_1": 32,
    "swin_t": 32,
    "swin_v2_t": 32,
    "vgg11_bn": 32,
    "vit_b_32": 224,
    "wide_resnet50_2": 32,
    "deeplabv3_mobilenet_v3_large": 64,
}


def _pictures(small: bool, sides: list[tuple[int, int]], norm: tuple = data.IMAGENET) -> list[Any]:
    if small:
        return [torch.randn(2, 3, *side) for side in sides]
    seen, unseen = data.images("calibration", norm, 13)[0], data.images("eval", norm, 125)[0]
    batches = [*seen.chunk(len(sides) - 1), unseen]
    pairs = zip(batches, sides, strict=True)
    return [nn.functional.interpolate(x, side, mode="bilinear") for x, side in pairs]


def _shrunken(name: str) -> tuple[nn.Module, int]:
    """The same classes with fewer and narrower blocks, where torchvision has a way to ask."""
    from torchvision import models

    swin = {"patch_size": [4, 4], "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2]}
    second = models.swin_transformer
    v2 = {"block": second.SwinTransformerBlockV2, "downsample_layer": second.PatchMergingV2}
    block = models.convnext.CNBlockConfig
    bottlenecks = functools.partial(models.ResNet, models.resnet.Bottleneck, [1, 1, 1, 1])
    makers = {
        "convnext_tiny": lambda: models.ConvNeXt([block(16, 32, 1), block(32, None, 1)]),
        "densenet121": lambda: models.DenseNet(8, (3, 3), 16),
        "maxvit_t": lambda: models.MaxVit((32, 32), 16, 2, [16, 32], [1, 1], 8, 0.0),
        "resnext50_32x4d": lambda: bottlenecks(groups=32, width_per_group=4),
        "swin_t": lambda: models.SwinTransformer(**swin, window_size=[3, 3]),
        "swin_v2_t": lambda: models.SwinTransformer(**swin, **v2, window_size=[3, 3]),
        "vit_b_32": lambda: models.VisionTransformer(32, 8, 2, 2, 64, 128),
        "wide_resnet50_2": lambda: bottlenecks(width_per_group=128),
    }
    return (makers[name](), 32) if name in makers else (_whole(name), TORCHVISION[name])


def _whole(name: str) -> nn.Module:
    from torchvision import models

    options: dict[str, Any] = {"weights_backbone": None} if "deeplab" in name else {}
    if name in ("googlenet", "inception_v3"):
        options = {"init_weights": False, "aux_logits": False}
    return models.get_model(name, **options)


def _torchvision(name: str, small: bool) -> Loaded:
    full = 299 if name == "inception_v3" else 224
    model, side = _shrunken(name) if small else (_whole(name), full)
    batches = _pictures(small, [(side, side)] * 3)
    return as_if_trained(model, batches[0]), batches


def as_if_trained(model: nn.Module, batch: Any) -> nn.Module:
    """Untrained models have zero heads and unfitted batch norms, which would hide every error."""
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim > 1 and weight.abs().max() < 1e-5:
                weight.normal_(std=0.05)
        model.eval()
        for norm in norms:
            norm.train().momentum = 1.0
        if norms:
            model(**batch) if isinstance(batch, dict) else model(batch)
        for norm in norms:
            # Exact statistics would make a deep untrained network amplify any noise without end.
            norm.running_var.mul_(1.5).add_(0.1 * norm.running_var.mean())
    return model.eval()


def _sentences(small: bool, repository: str) -> list[Any]:
    if small:
        lengths = [torch.tensor([[n], [n - 2]]) for n in (7, 5, 9)]
        masks = [(torch.arange(int(n[0])) < n).long() for n in lengths]
        return [{"input_ids": torch.randint(50, m.shape), "attention_mask": m} for m in masks]
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    seen, unseen = data.sentences("calibration")[0], data.sentences("eval")[0]
    groups = [*(seen[i : i + 8] for i in range(0, 16, 8)), unseen[:8]]
    encoded = [tokenizer(group, padding=True, return_tensors="pt") for group in groups]
    return [{key: batch[key] for key in ("input_ids", "attention_mask")} for batch in encoded]


def _hub(small: bool, cls: str, repository: str, **shrunken: Any) -> Any:
    import transformers

    model = getattr(transformers, cls)
    if small:
        return model(model.config_class(**shrunken)).eval()
    return model.from_pretrained(repository).eval()


def _distilbert(small: bool) -> Loaded:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    sizes = {"vocab_size": 50, "dim": 64, "hidden_dim": 128, "n_layers": 2, "n_heads": 2}
    model = _hub(small, "DistilBertForSequenceClassification", name, **sizes)
    return model, _sentences(small, name)


def _gpt2(small: bool) -> Loaded:
    name = "openai-community/gpt2"
    sizes = {"vocab_size": 50, "n_embd": 64, "n_layer": 2, "n_head": 2}
    model = _hub(small, "GPT2LMHeadModel", name, **sizes, bos_token_id=0, eos_token_id=0)
    return model, _sentences(small, name)


def _vit(small: bool) -> Loaded:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "image_size": 32}
    model = _hub(small, "ViTForImageClassification", "google/vit-base-patch16-224", **sizes)
    sides = [(32, 32) if small else (224, 224)] * 3
    return model, [{"pixel_values": x} for x in _pictures(small, sides, ((0.5,) * 3,) * 2)]


def _whisper_encoder(small: bool) -> Loaded:
    import transformers

    sizes = {"d_model": 48, "encoder_layers": 2, "decoder_layers": 0, "encoder_ffn_dim": 96}
    model = _hub(small, "WhisperModel", "openai/whisper-tiny", **sizes, max_source_positions=64)
    if small:
        return model.encoder, [{"input_features": torch.randn(2, 80, 128)} for _ in range(3)]
    extract = transformers.WhisperFeatureExtractor()
    batches = []
    for seconds in (5, 20, 12, 9):  # Synthetic sound: a wavering pitch and its harmonics.
        time = torch.arange(16_000 * seconds) / 16_000
        phase = 2 * torch.pi * (100 + 8 * seconds) * time + 30 * torch.sin(3 * time)
        voice = sum(torch.sin(k * phase) / k for k in range(1, 20)) * torch.sin(7 * time).relu()
        sound = (0.1 * voice + 0.003 * torch.randn(len(time))).numpy()
        batches.append(dict(extract(sound, sampling_rate=16_000, return_tensors="pt")))
    return model.encoder, batches


def _detr(small: bool) -> Loaded:
    import transformers

    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], out_features=["stage2"]
    )
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "num_queries": 5}
    sizes |= {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "backbone_config": backbone}
    sizes["num_labels"] = 91  # Untrained queries all agree, and three logits would err by chance.
    model = _hub(small, "DetrForObjectDetection", "facebook/detr-resnet-50", **sizes)
    sides = [(48, 64), (64, 48), (56, 56)] if small else [(320, 384), (384, 320), (352, 352)]
    return model, [
        {"pixel_values": x[:2], "pixel_mask": torch.ones_like(x[:2, 0], dtype=torch.long)}
        for x in _pictures(small, sides)
    ]


def _autoencoder(small: bool) -> Loaded:
    """Stable Diffusion's, with attention in the middle of its encoder and its decoder."""
    import diffusers

    widths = (32, 32) if small else (128, 256, 512, 512)
    model = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * len(widths),
        up_block_types=("UpDecoderBlock2D",) * len(widths),
        block_out_channels=widths,
        layers_per_block=1 if small else 2,
    )
    batches = _pictures(small, [(16, 16) if small else (64, 64)] * 3, ((0.5,) * 3,) * 2)
    return model.eval(), [{"sample": x[:2]} for x in batches]


ARCHITECTURES = {name: functools.partial(_torchvision, name) for name in TORCHVISION} | {
    "distilbert": _distilbert,
    "vit": _vit,
    "gpt2": _gpt2,
    "whisper_encoder": _whisper_encoder,
    "detr": _detr,
    "autoencoder": _autoencoder,
}


def load(name: str, *, small: bool = False) -> Loaded:
    torch.manual_seed(0)
    return ARCHITECTURES[name](small)
