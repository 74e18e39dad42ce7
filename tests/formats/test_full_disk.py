"""Every write, under a real limit on the size of files."""

import contextlib
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import qfx
from tests.models import Function

resource = pytest.importorskip("resource")


@contextlib.contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        # Python would cache a module's bytecode cut short, and fail to import it ever after.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "dont_write_bytecode", True)
            patch.setenv("PYTHONDONTWRITEBYTECODE", "1")
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("room", [0, 100, 3000])
@pytest.mark.parametrize("partial", [False, True])
def test_a_spool_that_runs_out_of_room_names_its_folder(partial, room):
    body = (lambda x, fc: fc(x if x.sum() > 0 else -x)) if partial else (lambda x, fc: fc(x))
    model, batches = Function(body, nn.Linear(32, 4)), [torch.randn(4, 32) for _ in range(8)]
    message = f"^Cannot spool the data to {tempfile.gettempdir()}.*TMPDIR"
    with pytest.raises(qfx.Error, match=message), room_for(room):
        qfx.quantize(model, batches if partial else iter(batches), partial=partial)


@pytest.mark.parametrize("name", ["a.qfx", "a.onnx", "a.pt2", "a.html"])
def test_a_write_that_runs_out_of_room_leaves_the_old_file_and_no_other(name, tmp_path):
    model, x = nn.Linear(32, 32), torch.randn(4, 32)
    graph, path = qfx.quantize(model, x), tmp_path / name
    if name == "a.html":
        write = qfx.compare(model, graph, x).save
    else:
        write = lambda path: (qfx.save if name == "a.qfx" else qfx.export)(graph, path)  # noqa: E731
    path.write_text("old")
    with pytest.raises(qfx.Error, match=r"Cannot write .*Free some space"), room_for(500):
        write(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("room", [0, 100, 3000])
def test_listing_onnx_runtimes_kernels_without_room_names_the_folder(room):
    fast = qfx.lower(qfx.quantize(nn.Linear(64, 96), torch.randn(4, 64)), engine="onnxruntime")
    message = f"cannot be written to {tempfile.gettempdir()}.*TMPDIR"
    with pytest.raises(qfx.Error, match=message), room_for(room):
        _ = qfx.inspect(fast).executed_int8_share
    assert qfx.inspect(fast).executed_int8_share == 1


def test_an_exported_file_is_checked_with_no_room_for_its_inputs_or_outputs(tmp_path):
    graph = qfx.quantize(nn.Conv2d(1, 2, 1), torch.randn(2, 1, 128, 128))
    with warnings.catch_warnings(action="error", category=qfx.Warning), room_for(20_000):
        qfx.export(graph, tmp_path / "a.onnx")
    assert [file.name for file in tmp_path.iterdir()] == ["a.onnx"]


def test_the_command_says_when_its_result_cannot_be_printed(tmp_path):
    model = Path(__file__).with_name("saved") / "v1.qfx"
    words = [sys.executable, "-m", "qfx", "inspect", model]
    with (tmp_path / "out").open("w") as out, room_for(50):
        run = subprocess.run(words, stdout=out, stderr=subprocess.PIPE, text=True)
    assert run.returncode == 1
    assert run.stderr.splitlines()[-1].startswith("qfx: error: Cannot print the result")
    assert "Traceback" not in run.stderr
