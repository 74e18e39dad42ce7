"""PyTorch's two reference flows, with the settings of the "qnnpack" target."""

import copy
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from qfx.errors import require
from qfx.ir.types import Anything

Observed = Callable[[Anything], None] | None


def fx_reference(
    model: nn.Module, batches: Sequence[Tensor], *, observed: Observed = None
) -> GraphModule:
    """What `prepare_fx` and `convert_to_reference_fx` make of a copy of a model.

    Args:
        observed: Called with the prepared model's output on each batch.
    """
    from torch.ao import quantization
    from torch.ao.quantization import backend_config, qconfig, quantize_fx

    settings = qconfig.default_per_channel_symmetric_qnnpack_qconfig
    mapping = quantization.QConfigMapping().set_global(settings)
    backend = backend_config.get_qnnpack_backend_config()
    with warnings.catch_warnings(action="ignore"):
        model = copy.deepcopy(model).eval()
        prepared = quantize_fx.prepare_fx(model, mapping, (batches[0],), backend_config=backend)
        _calibrate(prepared, batches, observed)
        return quantize_fx.convert_to_reference_fx(prepared, backend_config=backend)


def torchao_reference(
    model: nn.Module,
    batches: Sequence[Tensor],
    *,
    observed: Observed = None,
    quantizer: object = None,
) -> GraphModule:
    """What torchao's `prepare_pt2e` and `convert_pt2e` make of a copy, for the batches' shape.

    Args:
        quantizer: By default XNNPACK's, with per-channel weights.
    """
    flow = require("torchao.quantization.pt2e.quantize_pt2e", "This oracle", "torchao")
    xnnpack = require("torchao.testing.pt2e._xnnpack_quantizer", "This oracle", "torchao")
    settings = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
    with warnings.catch_warnings(action="ignore"):
        graph = torch.export.export(copy.deepcopy(model).eval(), (batches[0],)).module()
        prepared = flow.prepare_pt2e(
            graph, quantizer or xnnpack.XNNPACKQuantizer().set_global(settings)
        )
        _calibrate(prepared, batches, observed)
        return flow.convert_pt2e(prepared)


def _calibrate(prepared: nn.Module, batches: Sequence[Tensor], observed: Observed) -> None:
    with torch.no_grad():
        for batch in batches:
            output = prepared(batch.clone())
            if observed:
                observed(output)
