"""The vocabulary. The files here make, edit and run a graph.

`numbers/` has what quantization is made of, `calls/` how a graph takes a model's arguments, and
`analysis/` what can be told from a graph.
"""
