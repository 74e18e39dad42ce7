"""Folders of images, as people have them."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from qfx.errors import Error, warn

MAX_PIXELS = 80_000_000
_FORMATS = {"JPEG": ".jpg .jpeg .jpe .jfif", "PNG": ".png", "BMP": ".bmp", "GIF": ".gif"}
_FORMATS |= {"TIFF": ".tif .tiff", "WEBP": ".webp", "PPM": ".ppm .pgm .pbm"}
SUFFIXES = " ".join(_FORMATS.values()).split()


class Unreadable(Error):
    """A file is named like an image, but is none."""


def is_visible(name: str) -> bool:
    """Neither hidden nor added by an archiver."""
    return not name.startswith((".", "__MACOSX"))


def find_files(folder: Path) -> list[Path]:
    """All visible files at any depth, in order."""
    files, visited = [], set()
    for place, folders, names in os.walk(folder, followlinks=True):
        visited.add(os.path.realpath(place))
        new = (name for name in folders if os.path.realpath(Path(place, name)) not in visited)
        folders[:] = sorted(filter(is_visible, new))
        files += [Path(place, name) for name in sorted(names) if not name.startswith(".")]
    return files


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = Error(f"{path} has more than {MAX_PIXELS:,} pixels. Shrink it or move it away.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of sizes, which are checked here, and of metadata.
            with Image.open(path, formats=list(_FORMATS)) as file:
                if file.width * file.height > MAX_PIXELS:
                    raise too_large
                yield file
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError) as error:
        raise Unreadable(
            f"{path} is not a readable image ({error}). Fix it or move it away."
        ) from error


def readable(files: list[Path]) -> list[Path]:
    """The files that start like an image. One that is too large is an error, before any work."""
    good, bad = [], []
    for file in files:
        try:
            with _opened(file):
                good.append(file)
        except Unreadable:
            bad.append(file)
    if not good:
        raise Error(f"None of the {len(bad)} files, such as {bad[0]}, is an image. Check them.")
    if bad:
        warn(f"Leaving out {len(bad)} of the files, such as {bad[0]}: they are not images.")
    return good


def open_image(path: Path) -> Image.Image:
    """An image as a viewer shows it: upright, in 8-bit RGB, on white where it is transparent."""
    with _opened(path) as file:
        image, wide = ImageOps.exif_transpose(file), file.format == "TIFF" and file.mode == "I"
    if image.mode.startswith(("I", "F")):  # Grey, which `convert` would clip and not scale.
        shades = np.asarray(image) / (1 if image.mode == "F" else 2**16 - 1)
        if wide or not ((shades >= -0.01) & (shades <= 1.01)).all():
            raise Error(
                f"{path} has 32-bit or signed pixels, and does not say which value is white. "
                "Save it in 8 or 16 bits, or as floats from 0 to 1."
            )
        image = Image.fromarray((shades * 255).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


@dataclasses.dataclass(frozen=True)
class Preprocess:
    """Resize the shorter side to `resize`, cut `size` (channels, height, width) from the middle,
    and normalize. The defaults are those of most ImageNet classifiers."""

    size: tuple[int, ...] = (3, 224, 224)
    resize: int = 256
    interpolation: str = "bilinear"
    squash: bool = False
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def __call__(self, image: Image.Image) -> torch.Tensor:
        channels, height, width = self.size
        image = image.convert("L" if channels == 1 else "RGB")
        # The resized image must cover a box of the crop's shape, whose shorter side is `resize`.
        box = [side * self.resize // min(height, width) for side in (width, height)]
        ratio = max(Fraction(b, side) for b, side in zip(box, image.size, strict=True))
        full = box if self.squash else [int(side * ratio) for side in image.size]
        left, top = round((full[0] - width) / 2), round((full[1] - height) / 2)
        crop = left, top, left + width, top + height
        how = Image.Resampling[self.interpolation.upper()]
        if full[0] * full[1] <= MAX_PIXELS:
            image = image.resize((full[0], full[1]), how).crop(crop)
        else:  # A very long, thin image: enlarge only its middle.
            x0, y0, x1, y1 = (float(x / ratio) for x in crop)
            image = image.resize((width, height), how, (x0, y0, x1, y1))
        pixels = torch.from_numpy(np.array(image)).reshape(height, width, -1).permute(2, 0, 1) / 255
        mean, std = (torch.tensor(x[:channels])[:, None, None] for x in (self.mean, self.std))
        return (pixels - mean) / std
