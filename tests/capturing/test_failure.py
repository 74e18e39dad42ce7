"""A failed capture gives the user's line, the cause and the remedy, and little else."""

import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import qfx
from tests.models import Function


def branch(x):
    return x if x.sum() > 0 else -x


def loop(x):
    return sum(x for _ in range(int(x.abs().max().item()) + 1))


def array(x):
    return torch.from_numpy(x.numpy() * 2)


def through_a_library(x):
    return x * float(np.median(x))


def text(x):
    return x * len(f"{x.sum():.2f}")


def in_a_branch(x):
    def side(y):
        return y + next(iter(open(__file__))).count("a")

    return torch.cond(x.sum() > 0, side, torch.neg, (x,))


@pytest.mark.parametrize(
    ("body", "line", "cause"),
    [
        (branch, "x.sum() > 0", "needs a tensor's values"),
        (loop, ".item()", "needs a tensor's values"),
        (array, "x.numpy()", "out of PyTorch"),
        (through_a_library, "np.median", "out of PyTorch"),
        (text, "len(f", ""),
        (in_a_branch, "open(", ""),
    ],
)
def test_the_error_has_the_line_and_nothing_is_printed(body, line, cause, capfd):
    with pytest.raises(qfx.Error) as caught:
        qfx.capture(nn.Sequential(nn.Linear(4, 4), Function(body)), torch.randn(3, 4))
    place = rf"test_failure.py, line \d+ \(`.*{re.escape(line)}"
    assert re.search(rf"{place}.*{cause}.*\n", str(caught.value))
    assert len(str(caught.value).splitlines()) == 2
    assert capfd.readouterr() == ("", "")


SCRIPT = """
import qfx, torch

class Deep(torch.nn.Sequential):
    def forward(self, x):
        x = super().forward(x)
        return x if x.mean() > 0 else -x

def make():
    return Deep(*(torch.nn.Linear(4, 4) for _ in range(60)))

if __name__ == "__main__":
    qfx.quantize(make(), torch.randn(3, 4))
"""


@pytest.mark.parametrize("command", ["deep.py", "-m qfx quantize deep:make data.npy -o a.qfx"])
def test_a_whole_process_prints_under_twenty_lines(command, tmp_path):
    (tmp_path / "deep.py").write_text(SCRIPT)
    np.save(tmp_path / "data.npy", np.ones((8, 4), np.float32))
    words = [sys.executable, *command.split()]
    run = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 1
    assert "deep.py, line 7" in run.stderr
    assert len((run.stdout + run.stderr).splitlines()) < 20
