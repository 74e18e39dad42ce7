"""From one of our specs to torchao's, with our observer or a fake quantizer."""

import torch
from torch import Tensor
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantizer import QuantizationSpec

from qfx.ir.numbers.spec import Spec
from qfx.ir.types import Handle
from qfx.observers import make_observer
from qfx.passes.quantize.insert_qdq import roomy_grid


def _scheme(spec: Spec) -> torch.qscheme:
    if spec.axis is None:
        return torch.per_tensor_symmetric if spec.symmetric else torch.per_tensor_affine
    return torch.per_channel_symmetric if spec.symmetric else torch.per_channel_affine


class Observing(pt2e.ObserverBase):
    """One of our observers, as one of torchao's.

    Args:
        latest: Whether it forgets all but the last tensor, as for a weight that is being trained.
        exact: Whether a tensor that is always zero keeps the smallest scale.
    """

    def __init__(self, spec: Spec, watching: str, latest: bool, exact: bool, **_: object) -> None:
        super().__init__(spec.dtype)
        self.quant_min, self.quant_max, self.qscheme = spec.qmin, spec.qmax, _scheme(spec)
        self.ch_axis = -1 if spec.axis is None else spec.axis
        self.inner, self.latest, self.exact = make_observer(spec), latest, exact
        self.inner.watching = self.watching = watching

    def forward(self, x: Tensor) -> Tensor:
        if self.latest:
            self.inner = make_observer(self.inner.spec)
            self.inner.watching = self.watching
        return self.inner(x)

    def calculate_qparams(self, **_: object) -> tuple[Tensor, Tensor]:
        grid = self.inner.grid() if self.exact else roomy_grid(self.inner)
        return grid.scale.reshape(-1), grid.zero_point.reshape(-1)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Handle) -> None:
        """A checkpoint's ranges have a size that a new observer does not know yet."""
        for name, own in list(self.inner.named_buffers(recurse=False)):
            if (saved := state.get(f"{prefix}inner.{name}")) is not None:
                setattr(self.inner, name, saved.to(own.device, copy=True))
        self.inner.calls = self.inner.calls or int((self.inner.low <= self.inner.high).all())
        super()._load_from_state_dict(state, prefix, *args)


def their_spec(spec: Spec, watching: str, *, weight: bool, training: bool, exact: bool) -> Handle:
    """In training a weight has its present range, and an activation a moving average."""
    make: Handle
    if spec.dynamic and not training:
        make = pt2e.PlaceholderObserver.with_args(eps=spec.eps)
    elif training and not weight and spec.axis is None:
        rate = 1 if spec.dynamic else 0.01
        make = pt2e.MovingAverageMinMaxObserver.with_args(eps=spec.eps, averaging_constant=rate)
    else:
        make = Observing.with_args(
            spec=spec, watching=watching, latest=training, exact=exact or weight
        )
    make = pt2e.FakeQuantize.with_args(observer=make) if training else make
    return QuantizationSpec(
        spec.dtype, make, spec.qmin, spec.qmax, _scheme(spec), spec.axis, spec.dynamic
    )
