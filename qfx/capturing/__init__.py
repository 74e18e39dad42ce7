"""Capture: from a module, or another tool's graph, to a graph of ours."""
