"""A decoder as the stateful model that OpenVINO GenAI loads."""

import importlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from qfx.engines.onnx.openvino.engine import OpenVINO
from qfx.ir.module import Module
from qfx.ir.types import Function, Handle

# By default it would round the cache, and the inputs of weights-only layers, to 8 bits.
_AS_THE_GRAPH = {"KV_CACHE_PRECISION": "f16", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}


def write(graph: Module, adapt: Function, path: Path) -> Function:
    """`adapt` edits the ONNX model. The result runs the file on calls, and gives their logits."""
    openvino = importlib.import_module("openvino")
    _, network, weights = OpenVINO().stateful_network(graph, len(graph.signature.state), adapt)
    rows, zero = network.get_parameters()[-2:]
    zero.output(0).replace(openvino.op.Constant(np.zeros(1, np.int64)).output(0))
    network.remove_parameter(zero)
    rows.set_friendly_name("beam_idx")
    rows.output(0).set_names({"beam_idx"})
    network.validate_nodes_and_infer_types()
    for name, value in _AS_THE_GRAPH.items():
        network.set_rt_info(value, ["runtime_options", name])
    save(network, path)
    del weights  # The network pointed into these.

    def run(calls: Sequence[dict[str, Tensor]]) -> list[Tensor]:
        exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
        compiled = openvino.Core().compile_model(path, "CPU", exact)
        names, request = {x.any_name for x in compiled.inputs}, compiled.create_infer_request()
        rows = {"beam_idx": np.zeros(1, np.int32)}
        given = ({k: x.numpy() for k, x in call.items() if k in names} | rows for call in calls)
        return [torch.from_numpy(request.infer(x)["logits"]) for x in given]

    return run


def save(network: Handle, path: Path) -> None:
    try:
        importlib.import_module("openvino").save_model(network, path, compress_to_fp16=False)
    except RuntimeError as error:
        raise OSError(str(error).strip().splitlines()[-1]) from error
