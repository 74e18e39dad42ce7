"""Observers of the user's own, or PyTorch's."""

import torch
from torch import Tensor

from qfx.errors import Error
from qfx.ir.numbers.annotations import Group
from qfx.ir.numbers.spec import Spec
from qfx.ir.types import Handle
from qfx.observers.base import Observer

_IDEMPOTENT = ("MinMaxObserver", "PerChannelMinMaxObserver")


class Foreign(Observer):
    """Puts any object with `forward` and `calculate_qparams` behind the same checks as ours."""

    mergeable = False

    def __init__(self, spec: Spec, inner: Handle) -> None:
        super().__init__(spec)
        if not (hasattr(inner, "forward") and hasattr(inner, "calculate_qparams")):
            raise Error(f"An observer needs `forward` and `calculate_qparams`; {inner!r} does not.")
        self.inner = inner
        # A Quantizer's observers see a weight with every batch, which only extremes cannot tell.
        self.idempotent = not isinstance(spec, Group) or type(inner).__name__ in _IDEMPOTENT

    def update(self, x: Tensor, low: Tensor, high: Tensor) -> None:
        axis, own = self.spec.axis, getattr(self.inner, "ch_axis", None)
        per_channel = "per_channel" in str(getattr(self.inner, "qscheme", "per_channel"))
        if axis is not None and isinstance(own, int) and per_channel and (own - axis) % x.ndim:
            raise self._contradiction(f"has its channels on axis {own}, not {axis}", "axis")
        self.inner.forward(x)

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        spec, result = self.spec, self.inner.calculate_qparams()
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise Error(
                f"The observer of {self.watching} gave {result!r:.80}. Its `calculate_qparams` "
                "must return a scale and a zero point."
            )
        scale, zero_point = (torch.as_tensor(x, device=self.low.device).flatten() for x in result)
        if bool(((zero_point < spec.qmin) | (zero_point > spec.qmax)).any()):
            what = f"gave a zero point outside {spec.qmin} to {spec.qmax}"
            raise self._contradiction(what, "dtype and bounds")
        total = spec.qmin + spec.qmax
        middles = [0] if spec.format.signed else [(total + 1) // 2, total // 2]
        if spec.symmetric and (off := set(zero_point.tolist()) - set(middles)):
            what = f"gave the zero point {min(off)}, where a symmetric Spec has {middles[0]}"
            raise self._contradiction(what, "symmetry and dtype")
        # One step is let through: symmetric bounds are written both with and without their lowest.
        low, high = (getattr(self.inner, name, None) for name in ("quant_min", "quant_max"))
        if (low is not None and low < spec.qmin - 1) or (high is not None and high > spec.qmax + 1):
            what = f"is for the integers {low} to {high}, not {spec.qmin} to {spec.qmax}"
            raise self._contradiction(what, "dtype and bounds")
        count = self.low.numel()
        if not {len(scale), len(zero_point)} <= {1, count}:
            what = f"gave {len(scale)} scales and {len(zero_point)} zero points, not {count}"
            raise self._contradiction(what, "axis")
        if not bool((scale.isfinite() & (scale > 0)).all() & (zero_point % 1 == 0).all()):
            raise Error(
                f"The observer of {self.watching} gave a scale that is not positive and finite, or "
                "a zero point that is not an integer. Fix its `calculate_qparams`."
            )
        scale = scale.float().clamp(min=spec.eps)
        return scale.expand(count).clone(), zero_point.expand(count).clone()

    def _contradiction(self, what: str, field: str) -> Error:
        return Error(
            f"The observer of {self.watching} {what}. "
            f"Give the observer and its Spec the same {field}."
        )
