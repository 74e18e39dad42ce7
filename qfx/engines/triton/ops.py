"""The ops that stand for kernels in a compiled graph. Inductor calls them as they are."""

import contextvars
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from qfx.engines.triton.jobs import (
    Attend,
    Depthwise,
    Job,
    Normalize,
    Norms,
    Product,
    Route,
    Tensors,
)
from qfx.ir.numbers import fused
from qfx.ir.private import Op
from qfx.ir.types import Function, Runtime

launcher = contextvars.ContextVar[Callable[[type[Job], Tensors, str], list[Tensor]]]("launcher")
"""That of the program which is running."""

_LIBRARY = torch.library.Library("qfx_triton", "DEF")


def _launch(job: type[Job], *args: Runtime) -> Tensor | list[Tensor]:
    results = launcher.get()(job, args[:-1], args[-1])
    return results if job is Normalize else results[0]


def _define(name: str, job: type[Job], schema: str, empty: Function, tag: torch.Tag) -> Op:
    _LIBRARY.define(name + schema, tags=(tag,))
    _LIBRARY.impl(name, functools.partial(_launch, job), "CompositeExplicitAutograd")
    torch.library.register_fake(f"qfx_triton::{name}", empty, lib=_LIBRARY)
    return getattr(torch.ops.qfx_triton, name).default


def _empty_depthwise(x: Tensor, *rest: object) -> Tensor:
    return fused.Layer.parse(str(rest[-1])).empty_result(x, x.shape[-1])


def _empty_norms(x: Tensor, *rest: object) -> list[Tensor]:
    own = Norms.parse(str(rest[-1]))
    types = [own.dtype, getattr(torch, own.other)] if own.other else [own.dtype]
    return [x.new_empty(x.shape, dtype=dtype) for dtype in types]


_NORMS = "(Tensor input, Tensor channels, Tensor? others, str options) -> Tensor[]"
_DENSE, _STRIDED = torch.Tag.needs_contiguous_strides, torch.Tag.needs_exact_strides
_OPTIONAL_WEIGHT = fused.LAYER_SCHEMA.replace("Tensor weight", "Tensor? weight")
PRODUCT = _define("product", Product, fused.LAYER_SCHEMA, fused.empty_layer, _DENSE)
DEPTHWISE = _define("depthwise", Depthwise, _OPTIONAL_WEIGHT, _empty_depthwise, _DENSE)
EXPERTS = _define("experts", Route, fused.EXPERTS_SCHEMA, fused.empty_experts, _DENSE)
ATTENTION = _define("attention", Attend, fused.ATTENTION_SCHEMA, fused.empty_attention, _STRIDED)
NORM = _define("norm", Normalize, _NORMS, _empty_norms, _DENSE)
JOBS: dict[object, type[Job]] = {
    PRODUCT: Product,
    DEPTHWISE: Depthwise,
    EXPERTS: Route,
    ATTENTION: Attend,
    NORM: Normalize,
}
