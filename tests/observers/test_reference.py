"""Each observer against PyTorch's own, to the bit."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.ao import quantization

import qfx
from qfx.observers import make_observer
from tests.testing.profile import examples

SHAPES = {
    "normal": lambda x: x,
    "positive": torch.relu,
    "negative": lambda x: -x.abs() - 1,
    "tails": lambda x: x**5,
    "few values": torch.round,
    "constant": torch.ones_like,
    "zero": torch.zeros_like,
}
batch = st.builds(
    lambda shape, size, scale, seed: (
        SHAPES[shape](torch.randn(3, size, generator=torch.Generator().manual_seed(seed))) * scale
    ),
    st.sampled_from(list(SHAPES)),
    st.sampled_from([1, 7, 100, 5000, 50_000]),
    st.sampled_from([1.0, 1e-3, 30.0]),
    st.integers(0, 99),
)
grid = st.sampled_from([(torch.int8, None), (torch.int8, (-127, 127)), (torch.uint8, None)])


@pytest.mark.parametrize("kind", ["minmax", "per channel", "histogram"])
@examples(40)
@given(st.lists(batch, min_size=1, max_size=4), grid, st.booleans())
def test_an_observer_gives_pytorchs_scale_and_zero_point(kind, batches, grid, symmetric):
    dtype, bounds = grid
    axis, name = (0, "minmax") if kind == "per channel" else (None, kind)
    spec = qfx.Spec(
        dtype=dtype, bounds=bounds, symmetric=symmetric, axis=axis, observer=name, eps=2**-12
    )
    scheme = (
        f"per_{'tensor' if axis is None else 'channel'}_{'symmetric' if symmetric else 'affine'}"
    )
    cls = {
        "minmax": quantization.MinMaxObserver,
        "per channel": quantization.PerChannelMinMaxObserver,
        "histogram": quantization.HistogramObserver,
    }[kind]
    theirs = cls(
        dtype=torch.qint8 if dtype.is_signed else torch.quint8,
        qscheme=getattr(torch, scheme),
        eps=spec.eps,
        **dict(zip(("quant_min", "quant_max"), bounds or (), strict=False)),
    )
    ours = make_observer(spec)
    for x in batches:
        ours(x), theirs(x)
    for a, b in zip(ours.calculate_qparams(), theirs.calculate_qparams(), strict=True):
        assert a.flatten().tolist() == b.flatten().tolist()
