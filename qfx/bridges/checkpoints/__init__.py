"""Checkpoints in the compressed-tensors format, which transformers, vLLM and SGLang load."""
