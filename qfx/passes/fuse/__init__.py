"""Passes that turn a Q/DQ graph into one of few, large ops, for an engine that has their kernels."""
