"""Runs AMD Quark for bench/accuracy/ryzenai.py, in Quark's own environment, and prints its seconds.

python ryzenai_quark.py PRESET FLOAT.onnx CALIBRATION.npy OUT.onnx [no-equalization]
"""

import copy
import sys
import time

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader
from quark.onnx import ModelQuantizer
from quark.onnx.quantization.config import Config, get_default_config


class Reader(CalibrationDataReader):
    def __init__(self, name: str, images: np.ndarray) -> None:
        self.feeds = ({name: image[None]} for image in images)

    def get_next(self) -> dict | None:
        return next(self.feeds, None)


def main(preset: str, source: str, calibration: str, result: str, *options: str) -> None:
    reader = Reader(onnx.load(source).graph.input[0].name, np.load(calibration))
    config = Config(global_quant_config=copy.deepcopy(get_default_config(preset)))
    config.global_quant_config.include_cle &= "no-equalization" not in options
    start = time.process_time()
    ModelQuantizer(config).quantize_model(source, result, reader)
    print(time.process_time() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
