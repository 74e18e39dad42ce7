import importlib
import os

import pytest

for name in ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT", "HF_HUB_DISABLE_TELEMETRY"):
    os.environ[name] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

if not importlib.import_module("torch").cuda.is_available():  # Before anything imports Triton.
    os.environ["TRITON_INTERPRET"] = "1"

pytest.register_assert_rewrite("tests.converters.harness")


def pytest_xdist_setupnodes(specs):
    """Workers must start through the same loader as pytest did, or they cannot load MIGraphX."""
    for spec in specs:
        spec.python = os.environ.get("QFX_WORKER_PYTHON", spec.python)


def pytest_collection_modifyitems(items):
    """The longest file goes first, or one worker would be left with it at the end."""
    items.sort(key=lambda item: item.path.name != "test_differential.py")


def reseed():
    import torch

    torch.manual_seed(0)


def pytest_collectstart(collector):
    """Tables of models draw their weights when their file is imported, before any fixture runs."""
    reseed()


@pytest.fixture(autouse=True)
def seed():
    reseed()


@pytest.fixture
def no_gradients():
    import torch

    with torch.no_grad():
        yield
