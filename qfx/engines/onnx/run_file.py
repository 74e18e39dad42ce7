"""A script that runs an ONNX file with an engine's default settings. It imports nothing of qfx.

usage: python run_file.py ENGINE FILE FOLDER

It reads FOLDER/inputs.npz, and writes FOLDER/out.npz.
"""

import os
import sys
from pathlib import Path

import numpy as np


def main(engine: str, file: str, folder: str) -> None:
    os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", ORT_DISABLE_TELEMETRY="1")
    inputs = list(np.load(Path(folder, "inputs.npz")).values())
    if engine == "openvino":
        import openvino

        core, model = openvino.Core(), Path(file).read_bytes()
        # Left to itself it rounds floats further, which is a choice and not a fault.
        exact = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
        outputs = core.compile_model(core.read_model(model), "CPU", exact)(inputs).to_tuple()
    else:
        import onnxruntime

        session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        names = [x.name for x in session.get_inputs()]
        outputs = session.run(None, dict(zip(names, inputs, strict=True)))
    np.savez(Path(folder, "out"), *outputs)


if __name__ == "__main__":
    main(*sys.argv[1:])
