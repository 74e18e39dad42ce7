import importlib.util
import os

if not importlib.util.find_spec("triton") and "CI" not in os.environ:
    collect_ignore_glob = ["*.py"]  # PyTorch brings Triton only on Linux.
