"""Another library's observer is held to the Spec that names it."""

import dataclasses
import functools

import pytest
import torch
from torch.ao.quantization import MinMaxObserver, PerChannelMinMaxObserver

import qfx
from qfx.observers import make_observer


@dataclasses.dataclass
class Returns:
    result: object

    def forward(self, x):
        return x

    def calculate_qparams(self):
        return self.result


def grid(inner, **spec):
    observer = make_observer(qfx.Spec(observer=inner, **spec))
    observer(torch.arange(9.0).reshape(3, 3))
    return observer.grid()


@pytest.mark.parametrize(
    "inner, spec, message",
    [
        (lambda: Returns((0.1, 3)), {"symmetric": True}, "zero point 3"),
        (lambda: Returns((0.1, 0)), {"symmetric": True, "dtype": torch.uint8}, "has 128"),
        (lambda: Returns((0.1, 200)), {}, "outside -128 to 127"),
        (lambda: Returns((0.1, 0.5)), {}, "not an integer"),
        (lambda: Returns((torch.nan, 0)), {}, "not positive and finite"),
        (lambda: Returns(([0.1, 0.2], [0, 0])), {"axis": 0}, "2 scales"),
        (lambda: Returns(0.1), {}, "a scale and a zero point"),
        (MinMaxObserver, {"symmetric": True}, "0 to 255"),
        (PerChannelMinMaxObserver, {"dtype": torch.uint8}, "3 scales"),
        (PerChannelMinMaxObserver, {"dtype": torch.uint8, "axis": 1}, "axis 0, not 1"),
    ],
)
def test_an_observer_that_contradicts_its_spec_is_refused(inner, spec, message):
    with pytest.raises(qfx.Error, match=message):
        grid(inner, **spec)


def test_an_observer_that_fits_its_spec_sets_the_grid():
    inner = functools.partial(MinMaxObserver, torch.qint8, torch.per_tensor_symmetric)
    found = grid(inner, symmetric=True, bounds=(-127, 127))
    assert found.arguments()[:2] == (pytest.approx(8 / 127.5), 0)
    assert grid(lambda: Returns((1e-9, 0)), eps=2**-12).scale == 2**-12
