"""The vocabulary. The files here make, edit and run a graph.

`numbers/` has what quantization is made of, `calls/` how a graph takes a model's arguments,
`analysis/` what can be told from a graph, and `ops/` the ops that are not ATen's.
"""
