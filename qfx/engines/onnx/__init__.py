"""ONNX: the file, and OpenVINO and ONNX Runtime, which run it on the CPU."""
