import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image

import qfx
from qfx.cli import images
from qfx.cli.models import load_model

RED = (200, 30, 30)


def pixel(path, at=(0, 0)):
    return pytest.approx(images.open_image(path).getpixel(at), abs=3)


def test_grey_cmyk_palette_alpha_and_16_bit_images_become_what_a_viewer_shows(tmp_path):
    red = Image.new("RGB", (8, 8), RED)
    for name, image, expected in [
        ("grey.JPEG", Image.new("L", (8, 8), 90), (90, 90, 90)),
        ("cmyk.jpg", red.convert("CMYK"), RED),
        ("palette.gif", red, RED),
        ("clear.png", Image.new("RGBA", (8, 8), (*RED, 0)), (255, 255, 255)),
        ("deep.png", Image.fromarray(np.full((8, 8), 90 * 257, np.uint16)), (90, 90, 90)),
        ("floats.tif", Image.fromarray(np.full((8, 8), 90 / 255, np.float32)), (90, 90, 90)),
    ]:
        image.save(tmp_path / name)
        assert pixel(tmp_path / name) == expected


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_an_image_whose_white_is_not_known_is_refused(dtype, tmp_path):
    Image.fromarray(np.full((8, 8), 90, dtype)).save(tmp_path / "a.tif")
    with pytest.raises(qfx.Error, match=r"a\.tif .* which value is white"):
        images.open_image(tmp_path / "a.tif")


def test_exif_rotation_is_applied(tmp_path):
    image, exif = Image.new("RGB", (32, 16)), Image.Exif()
    image.paste(RED, (0, 0, 16, 16))
    exif[0x0112] = 6  # Shown turned a quarter clockwise, so the left half is on top.
    image.save(tmp_path / "a.jpg", exif=exif)
    assert images.open_image(tmp_path / "a.jpg").size == (16, 32)
    assert pixel(tmp_path / "a.jpg", (8, 4)) == RED


def test_hidden_files_and_link_cycles_are_left_out(tmp_path):
    for name in ("b/2.jpg", "a.png", "._a.png", ".git/c.jpg", "__MACOSX/b/2.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b" / "up").symlink_to(tmp_path)
    assert images.find_files(tmp_path) == [tmp_path / "a.png", tmp_path / "b" / "2.jpg"]


def test_a_file_that_is_no_image_is_left_out_with_a_warning(tmp_path):
    Image.new("RGB", (8, 8)).save(good := tmp_path / "a.jpg")
    (bad := tmp_path / "b.jpg").write_text("<html>404</html>")
    with pytest.warns(qfx.Warning, match=r"b\.jpg"):
        assert images.readable([good, bad]) == [good]


def test_a_huge_image_is_refused_from_its_header(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 10000 9000 255\n")
    with pytest.raises(qfx.Error, match="more than 80,000,000 pixels"):
        images.readable([tmp_path / "a.pgm"])


@pytest.mark.parametrize("size", [(500, 375), (333, 501), (100, 100)])
def test_preprocessing_is_the_models_own(size):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
    source = load_model("resnet18.a1_in1k", "random")
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(source.model))
    assert torch.equal(source.preprocess(image), theirs(image))
    theirs = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms()
    assert torch.equal(load_model("squeezenet1_1", "random").preprocess(image), theirs(image))
