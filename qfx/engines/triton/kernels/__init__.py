"""The kernels. Each takes its compile-time facts as `F`, a `Form`, and its sizes as `T`, a `Tile`."""
