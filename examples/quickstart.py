"""Quantize a pretrained ResNet-50, run it in int8, and print its size, speed and agreement.

It runs on a GPU if there is one, and otherwise on the CPU. The pictures are photographs that
scikit-image ships. A real job calibrates on a hundred or more samples of its own data.
"""

import skimage.data
import timm
import torch
from PIL import Image
from torchvision.transforms.functional import five_crop

import qfx

device, target = ("cuda", "gpu") if torch.cuda.is_available() else ("cpu", "cpu")
model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval().to(device)
preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(model))


def views(*names: str) -> list[torch.Tensor]:
    """Each photograph, and five parts of it, as batches of one."""
    photos = [Image.fromarray(getattr(skimage.data, name)()).convert("RGB") for name in names]
    parts = [part for photo in photos for part in five_crop(photo, min(photo.size) * 2 // 3)]
    return [preprocess(picture)[None] for picture in photos + parts]


quantized = qfx.quantize(
    model, views("astronaut", "coffee", "rocket", "coins", "grass"), target=target
)
fast = qfx.lower(quantized)
print(qfx.compare(model, fast, views("chelsea", "camera")))
