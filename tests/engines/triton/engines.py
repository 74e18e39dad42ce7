"""The triton engine runs on a GPU if there is one, and otherwise on Triton's interpreter."""

import pytest
import torch

import qfx
from qfx.engines.triton import Triton, ops
from qfx.engines.triton.gpu import Gpu
from qfx.engines.triton.programs import fused_graph
from tests.models import sqnr

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="there is no GPU")

KERNELS_ALONE = Triton(inductor=False, verify=False)
"""In float32, with nothing to step in for a wrong kernel."""


def kernels_of(graph, precision=torch.float16):
    """The nodes that are kernels, in the graph that the engine compiles."""
    [part] = qfx.lower(graph, engine="triton").plan.parts
    nodes = fused_graph(part.graph, Gpu.of(DEVICE), precision).graph.nodes
    return [node for node in nodes if node.target in ops.JOBS]


@torch.no_grad()
def assert_as_exact(fast, graph, model, *inputs):
    """Values that round the other way spread, but leave the error from float as it was."""
    exact = model(*inputs)
    assert sqnr(exact, fast(*inputs)) > sqnr(exact, graph(*inputs)) - 1.5
