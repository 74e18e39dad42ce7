"""To and from torchao, transformers and diffusers. Only this folder imports them."""

KEY = "quantization_annotation"
"""Where torchao keeps a node's annotation."""

NOTE = "transformers"
"""Where a graph's notes describe the model of transformers that it came from."""

DIFFUSERS = "diffusers"
"""Likewise for one of diffusers."""
