"""A script that runs an ONNX file on an engine. It imports nothing of qfx.

usage: python run_file.py ENGINE SETTINGS FILE < inputs.npz > outputs.npz

The settings are "default", or "float32" for OpenVINO, or "as written" for ONNX Runtime.
"""

import io
import os
import sys

import numpy as np


def main(engine: str, settings: str, file: str) -> None:
    os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", ORT_DISABLE_TELEMETRY="1")
    inputs = list(np.load(io.BytesIO(sys.stdin.buffer.read())).values())
    stdout = os.dup(1)
    os.dup2(2, 1)  # Whatever an engine prints must not mix with the outputs.
    if engine == "openvino":
        if limit := os.environ.get("ONEDNN_MAX_CPU_ISA"):  # As the engine does.
            os.environ.setdefault("OV_CPU_MAX_ISA", limit)
        import openvino

        core = openvino.Core()
        config = {"INFERENCE_PRECISION_HINT": "f32"} if settings == "float32" else {}
        outputs = core.compile_model(core.read_model(file), "CPU", config)(inputs).to_tuple()
    else:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        if settings == "as written":
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        names = [x.name for x in session.get_inputs()]
        outputs = session.run(None, dict(zip(names, inputs, strict=True)))
    with open(stdout, "wb") as pipe:
        np.savez(pipe, *outputs)


if __name__ == "__main__":
    main(*sys.argv[1:])
