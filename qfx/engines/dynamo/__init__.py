"""The `torch.compile` backends."""
