"""Files: `.qfx`, `.pt2`, and ONNX import."""
