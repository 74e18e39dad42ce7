"""The converters' cases and drawn models, on the engine that has no converters."""

import pytest
import torch
from hypothesis import given, reject
from hypothesis import strategies as st

import qfx
from qfx import testing as T
from qfx.engines.triton import Triton
from qfx.ir.calls.tree import tensors_in
from qfx.passes.quantize.annotate import NothingToQuantize
from tests.converters import harness
from tests.converters.cases import FLOAT, LAYERS
from tests.engines.triton.engines import KERNELS_ALONE, ON_GPU
from tests.models import Function
from tests.testing.engines import UNREACHED
from tests.testing.profile import examples

TARGETS = ["gpu", "gpu-fp8", "gpu-w8", "gpu-w4", "tensorrt", "cpu-vnni"]


@pytest.mark.parametrize("name", harness.EVERY)
def test_a_float_case_agrees_with_the_model(name):
    if name == "ranks" and torch.__version__ < "2.12":
        pytest.skip("this PyTorch captures it for one batch size")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        harness.check_float(name, KERNELS_ALONE)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", harness.QUANTIZED)
def test_a_quantized_case_agrees_with_its_graph_and_runs_on_kernels(name, target):
    if name == "matmul" and "-w" in target:
        with pytest.raises(qfx.Error, match="no constant weight"):
            harness.quantized(name, target)
        return
    harness.check_quantized(name, KERNELS_ALONE, target)
    report = qfx.inspect(qfx.lower(harness.quantized(name, target), engine=KERNELS_ALONE))
    executed = report.executed_int8_share + report.executed_float8_share
    executed += report.executed_compressed_share
    assert executed == pytest.approx(1 - report.shares.get("float", 0))
    assert executed == 1 or name not in LAYERS


@pytest.mark.parametrize("part", range(8 if ON_GPU else 1))
@torch.no_grad()
def test_float_cases_go_through_inductor_in_one_part(part):
    """Several to a graph, as each compile takes seconds. Without a GPU it is a sample of them."""
    names = [name for name in FLOAT if name != "casts"][part::8]  # That one names the CPU.
    models = [FLOAT[name][0] for name in names]
    model = Function(lambda xs, *parts: [f(x) for f, x in zip(parts, xs, strict=True)], *models)
    example = ([harness.sample(name, 2) for name in names],)
    fast = qfx.lower(qfx.capture(model, example), engine=Triton(inductor=True), strict=True)
    for batch in (2, 3):
        xs = [harness.sample(name, batch, seed=batch) for name in names]
        tolerance = 5e-3 if ON_GPU else 1e-4  # PyTorch's convs take TF32 there.
        actual, expected = tensors_in(fast(xs)), tensors_in(model(xs))
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    assert len(fast.plan.parts) == 1


@pytest.mark.filterwarnings(UNREACHED, "ignore:triton computes in float:qfx.Warning")
@examples(24)
@given(case=T.cases(), target=st.sampled_from(TARGETS) | T.targets(), fold=st.booleans())
def test_drawn_models_agree_with_their_graphs(case, target, fold):
    try:
        graph = qfx.quantize(case.model, case.batches, target=target, fold_weights=fold)
    except NothingToQuantize:
        reject()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        T.assert_engine_agrees(graph, case.batches[:1], engine=KERNELS_ALONE, strict=True)
    with torch.no_grad():  # In the precision that it chooses, it passes its own check.
        qfx.lower(graph, engine=Triton(inductor=False), strict=True)(case.batches[0])
