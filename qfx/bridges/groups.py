"""From the observers that torchao would put on a graph's edges to our groups."""

import copy
import functools

import torch
from torchao.quantization import pt2e

from qfx.errors import Error
from qfx.ir.numbers.annotations import Group
from qfx.ir.types import Handle

_PLAIN = {torch.quint8: torch.uint8, torch.qint8: torch.int8, torch.qint32: torch.int32}
_PER_CHANNEL = (torch.per_channel_affine, torch.per_channel_symmetric)
_SYMMETRIC = (torch.per_tensor_symmetric, torch.per_channel_symmetric)
_SMALLEST_SCALE = 2.0**-126


def group_of(observer: Handle, known: dict[Handle, Group]) -> Group:
    """Edges that have one observer have one group."""
    if observer in known:
        return known[observer]
    if isinstance(observer, pt2e.FakeQuantizeBase):
        raise Error(
            "It has a fake quantizer, which is for training. Give the quantizer its settings for "
            "calibration (`is_qat=False`), or train with `prepare_qat_pt2e` and lower the result."
        )
    scheme = getattr(observer, "qscheme", None)
    if hasattr(observer, "convert") or scheme == torch.per_channel_affine_float_qparams:
        raise Error(
            f"Its {type(observer).__name__} does not give a scale and an integer zero point for "
            "each tensor or channel, which is all that an engine takes. Use another observer."
        )
    derived = isinstance(observer, pt2e.DerivedObserverOrFakeQuantize)
    given = derived or isinstance(observer, pt2e.FixedQParamsObserver)
    sources = tuple(group_of(source, known) for source in observer.obs_or_fqs) if derived else ()
    if any(source.dynamic for source in sources):
        raise Error("It is derived from a dynamic spec, which has no scale yet. Leave it in float.")
    dynamic = bool(getattr(observer, "is_dynamic", False))
    bounds = (observer.quant_min, observer.quant_max)
    known[observer] = Group(
        number=len(known),
        dtype=_PLAIN.get(observer.dtype, observer.dtype),
        bounds=None if None in bounds else bounds,
        symmetric=scheme in _SYMMETRIC and not given,
        axis=int(observer.ch_axis) if scheme in _PER_CHANNEL else None,
        observer=functools.partial(copy.deepcopy, observer),
        eps=float(getattr(observer, "eps", 2.0**-23)) if dynamic else _SMALLEST_SCALE,
        dynamic=dynamic,
        sources=sources,
        derive=functools.partial(_derived, observer) if derived else None,
    )
    return known[observer]


def _derived(observer: Handle, sources: list[object]) -> object:
    fresh = copy.copy(observer)
    fresh.obs_or_fqs = sources
    return fresh
