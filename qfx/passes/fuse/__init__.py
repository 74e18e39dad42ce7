"""Passes that turn a Q/DQ graph into few, large ops, for an engine that has their kernels."""
