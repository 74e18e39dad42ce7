"""torchao's Quantizers in our flow, and our targets in torchao's. Only this folder imports it."""

KEY = "quantization_annotation"
"""Where torchao keeps a node's annotation."""
