"""The kernels. Each is compiled for a `Form` and a `Tile`, which it calls `F` and `T`."""
