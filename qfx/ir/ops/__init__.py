"""The two ops that a model's graph may hold beside ATen's, for what those cannot say."""
