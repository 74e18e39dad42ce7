"""Benchmarks, by subject. Each runs as `python -m bench.FOLDER.NAME`."""
