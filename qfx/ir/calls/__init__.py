"""How a graph of flat tensors takes a model's own arguments, and keeps its state."""
