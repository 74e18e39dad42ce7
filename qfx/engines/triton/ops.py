"""The ops that stand for kernels in a compiled graph. Inductor calls them as they are."""

import contextvars
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from qfx.engines.triton.jobs import Attend, Depthwise, Job, Product, Tensors
from qfx.ir import fused
from qfx.ir.types import Op, Runtime

launcher = contextvars.ContextVar[Callable[[type[Job], Tensors, str], Tensor]]("launcher")
"""That of the program which is running."""

_LIBRARY = torch.library.Library("qfx_triton", "DEF")


def _launch(job: type[Job], *args: Runtime) -> Tensor:
    return launcher.get()(job, args[:-1], args[-1])


def _define(name: str, job: type[Job], schema: str, empty: Callable[..., Tensor], tag: torch.Tag) -> Op:
    _LIBRARY.define(name + schema, tags=(tag,))
    _LIBRARY.impl(name, functools.partial(_launch, job), "CompositeExplicitAutograd")
    torch.library.register_fake(f"qfx_triton::{name}", empty, lib=_LIBRARY)
    return getattr(torch.ops.qfx_triton, name).default


def _empty_depthwise(x: Tensor, *rest: object) -> Tensor:
    return fused.Layer.parse(str(rest[-1])).empty_result(x, x.shape[-1])


_DENSE, _STRIDED = torch.Tag.needs_contiguous_strides, torch.Tag.needs_exact_strides
_OPTIONAL_WEIGHT = fused.LAYER_SCHEMA.replace("Tensor weight", "Tensor? weight")
PRODUCT = _define("product", Product, fused.LAYER_SCHEMA, fused.empty_layer, _DENSE)
DEPTHWISE = _define("depthwise", Depthwise, _OPTIONAL_WEIGHT, _empty_depthwise, _DENSE)
ATTENTION = _define("attention", Attend, fused.ATTENTION_SCHEMA, fused.empty_attention, _STRIDED)
JOBS: dict[object, type[Job]] = {PRODUCT: Product, DEPTHWISE: Depthwise, ATTENTION: Attend}
