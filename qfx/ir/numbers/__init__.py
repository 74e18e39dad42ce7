"""What quantization is made of: formats, specs, grids, the ops that use them, and targets."""
