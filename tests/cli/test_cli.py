import json
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

import qfx
from qfx.cli import main
from qfx.formats.pt2 import read_pt2
from tests.converters import harness
from tests.models import residual, sqnr

pytestmark = pytest.mark.filterwarnings("default::qfx.Warning")
MODEL = "tests.cli.test_cli:model"


def model():
    torch.manual_seed(0)
    return residual()


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        assert main(line.split()) == status
        printed = capsys.readouterr()
        return (
            printed.err if status else json.loads(printed.out) if "--json" in line else printed.out
        )

    return run


@pytest.fixture
def arrays(tmp_path):
    x = torch.randn(21, 3, 12, 12)
    labels = model()(x).argmax(1)
    labels[:7] = model()(x).argsort(1)[:7, 0]
    np.save(tmp_path / "x.npy", x.double().numpy())
    np.savez(tmp_path / "xy.npz", x=x.numpy(), labels=labels.numpy())
    return x


@pytest.fixture
def photos(tmp_path):
    random = np.random.default_rng(0)
    for i in range(10):
        (folder := tmp_path / "photos" / str(i % 5)).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(random.integers(0, 256, (40, 30 + i, 3), np.uint8))
        image.convert(["RGB", "L", "CMYK"][i % 3]).save(folder / f"{i}.JPEG")
    (tmp_path / "photos" / "Thumbs.db").write_text("stray")


def test_the_four_commands_on_arrays(run, arrays):
    made = run(f"quantize {MODEL} x.npy -o m.qfx --samples 16 --exclude fc --json")
    assert (made["samples"], [layer["name"] for layer in made["in_float"]]) == (16, ["fc"])
    assert sqnr(model()(arrays), qfx.load("m.qfx")(arrays)) > 35
    scores = run(f"evaluate m.qfx xy.npz --reference {MODEL} --report r.html --json")
    assert (scores["samples"], scores["reference_top1"], scores["top5"]) == (21, 14 / 21, 1)
    assert scores["sqnr"] > 35
    timed = run(f"benchmark m.qfx --batch-size 3 --reference {MODEL} --json")
    assert timed["throughput"] == pytest.approx(3 / timed["latency"])
    assert "excluded by 'fc'" in run("inspect m.qfx --engine onnxruntime")


def test_a_saved_model_remembers_its_preprocessing(run, photos):
    run(f"quantize {MODEL} photos -o m.qfx --image-size 16 --mean 0.5 --std 0.1")
    remembered = run(f"evaluate m.qfx photos --reference {MODEL} --json")
    stated = f"evaluate m.qfx photos --reference {MODEL} --json --image-size 16 --std 0.1 --mean"
    assert remembered["samples"] == 10
    assert remembered == run(f"{stated} 0.5") != run(f"{stated} 0.4")


def test_a_timm_name(run, photos):
    made = run("quantize test_resnet photos -o m.qfx --weights random --image-size 32 --json")
    assert made["int8_share"] == 1


@pytest.mark.parametrize("dynamic", [None, ({0: torch.export.Dim.DYNAMIC},)])
def test_a_pt2_file_keeps_its_module_names(run, arrays, dynamic):
    torch.export.save(torch.export.export(model(), (arrays[:2],), dynamic_shapes=dynamic), "m.pt2")
    made = run("quantize m.pt2 x.npy -o m.qfx --exclude stem --json")
    assert [layer["name"] for layer in made["in_float"]] == ["stem.0"]
    assert run("evaluate m.qfx xy.npz --reference m.pt2 --json")["sqnr"] > 35


@pytest.mark.parametrize(
    "name", ["splits", "peaks", "lookups", "where", "fills", "gates", "transformer"]
)
def test_a_pt2_file_reads_as_pytorch_reads_it(name, tmp_path):
    module, x = harness.CASES[name][0], harness.sample(name, 3)
    with torch.no_grad():
        torch.export.save(torch.export.export(module, (x,)), tmp_path / "m.pt2")
        torch.testing.assert_close(read_pt2(tmp_path / "m.pt2")(x), module(x))


def test_a_pt2_files_limits_on_sizes_hold_in_the_command(run, arrays):
    side = torch.export.Dim("side", min=8, max=12)
    axes = ({0: torch.export.Dim.DYNAMIC, 2: side, 3: side},)
    torch.export.save(torch.export.export(model(), (arrays,), dynamic_shapes=axes), "m.pt2")
    np.save("wide.npy", np.ones((4, 3, 16, 16), np.float32))
    assert "does not fit the program" in run("quantize m.pt2 wide.npy -o m.qfx", status=1)
    run("quantize m.pt2 x.npy -o m.qfx --effort 0")
    with pytest.raises(qfx.Error, match="holds only where"):
        qfx.load("m.qfx")(torch.ones(2, 3, 16, 16))
    with open("m.pt2", "wb") as file:
        file.truncate(17 << 30)
    assert "past the limits" in run("inspect m.pt2", status=1)


def test_a_pt2_file_with_pickled_weights_is_refused(run, arrays):
    torch.export.save(torch.export.export(model(), (arrays,)), "m.pt2")
    with zipfile.ZipFile("m.pt2") as old, zipfile.ZipFile("pickled.pt2", "w") as new:
        for name in old.namelist():
            new.writestr(
                name, old.read(name).replace(b'"use_pickle": false', b'"use_pickle": true')
            )
    assert "pickled objects" in run("inspect pickled.pt2", status=1)


def test_an_exported_onnx_file_runs_on_a_chosen_provider(run, arrays):
    run(f"quantize {MODEL} x.npy -o m.onnx --target cpu-vnni")
    assert run(f"evaluate m.onnx xy.npz --provider CPU --reference {MODEL} --json")["sqnr"] > 35
    assert run("benchmark m.onnx --json")["engine"] == "onnxruntime"
    options = "--provider VitisAI --provider-option cacheKey=a"
    assert "no provider 'VitisAI'" in run(f"benchmark m.onnx {options}", status=1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("quantize resnet5O x.npy -o m.qfx", "Did you mean resnet"),
        ("quantize nowhere:model x.npy -o m.qfx", "No module named 'nowhere'"),
        (f"quantize {MODEL} missing -o m.qfx", "no file or folder"),
        (f"quantize {MODEL} x.npy -o missing/m.qfx", "no folder"),
        (f"quantize {MODEL} x.npy -o m.bin", ".onnx"),
        (f"quantize {MODEL} x.npy -o m.qfx --target tpu", "no target"),
        (f"quantize {MODEL} objects.npy -o m.qfx", "numeric arrays"),
        (f"evaluate {MODEL} x.npy", "Labels for arrays"),
        ("inspect x.npy", "--weights"),
        ("inspect missing.qfx", "no file"),
    ],
)
def test_a_mistake_gets_a_message_and_writes_nothing(run, arrays, tmp_path, line, message):
    np.save("objects.npy", np.array([{}], dtype=object))
    before = set(tmp_path.iterdir())
    assert message in run(line, status=1)
    assert set(tmp_path.iterdir()) == before
