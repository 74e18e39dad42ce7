"""Drawn models against the reference flows, the float model and the engines."""

import contextlib

import pytest
import torch
from hypothesis import assume, given, reject
from hypothesis import strategies as st
from hypothesis.errors import UnsatisfiedAssumption
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

import qfx
from qfx import passes as P
from qfx import testing as T
from qfx.data.batches import ShapeMismatch
from qfx.ir.calls.tree import tensors_in
from qfx.passes.quantize.annotate import NothingToQuantize
from tests.testing.engines import (
    NO_KERNEL,
    TARGETS,
    UNREACHED,
    DynamicOnnxRuntime,
    DynamicOpenVINO,
    engines_for,
)
from tests.testing.profile import examples

ENGINES = ("openvino", "onnxruntime")
pytestmark = pytest.mark.filterwarnings(NO_KERNEL, UNREACHED, "ignore:torch.quantize")


@pytest.fixture
def fresh():
    """Hypothesis often varies only the data. Until something fails, draw a new model instead."""
    passed, failed = set(), []

    @contextlib.contextmanager
    def checking(case):
        model = case.source.partition("torch.manual_seed")[0]
        assume(failed or model not in passed)
        try:
            yield
        except UnsatisfiedAssumption:
            raise
        except Exception:
            failed.append(case)
            raise
        passed.add(model)

    yield checking
    print(f"\n{len(passed)} distinct models passed")


@examples(28)
@given(case=T.cases(T.FX_LAYERS))
def test_qnnpack_equals_the_fx_flow(fresh, case):
    with fresh(case):
        ours = qfx.quantize(case.model, case.batches, target="qnnpack")
        T.assert_same_quantization(T.fx_reference(case.model, case.batches), ours, case.batches)


@examples(10)
@given(case=T.cases(T.TORCHAO_LAYERS, max_layers=4, max_rank=4, one_batch_size=True))
def test_qnnpack_equals_torchao_where_that_equals_the_fx_flow(fresh, case):
    with fresh(case):
        ours = qfx.quantize(case.model, case.batches, target="qnnpack")
        for oracle in (T.fx_reference, T.torchao_reference):
            T.assert_same_quantization(oracle(case.model, case.batches), ours, case.batches)


@examples(28)
@given(case=T.cases(), engine=st.sampled_from(ENGINES))
def test_float_passes_and_engines_keep_the_function(fresh, case, engine):
    with fresh(case):
        graph = qfx.capture(case.model, case.batches[0])
        T.assert_same_outputs(case.model, graph, case.batches, tolerance=1e-4)
        folds = P.Canonicalize(), P.FoldBatchNorm(), P.FoldAffine()
        steps = *folds, P.FoldShuffles(), P.HoistSlices(), P.OpenAttention(above=0)
        T.assert_keeps_function(qfx.Pipeline(steps), graph, case.batches)
        T.assert_engine_agrees(graph, case.batches[:1], engine=engine, strict=True)


@examples(28)
@given(case=T.cases(), target=T.targets(), effort=st.integers(0, 2), fold=st.booleans())
def test_a_quantized_graph_survives_saving_and_the_cpu_engines_agree(
    fresh, case, target, effort, fold
):
    with fresh(case):
        graph = qfx.quantize(
            case.model, case.batches, target=target, effort=effort, fold_weights=fold
        )
        T.assert_round_trips(graph, case.batches)
        for engine in ENGINES:
            T.assert_engine_agrees(graph, case.batches[:1], engine=engine, strict=True)


@pytest.mark.filterwarnings(r"ignore:\w+ computes in float")
@pytest.mark.parametrize("engines", TARGETS[:2])
@examples(8)
@given(case=T.cases(max_layers=5), target=T.formats(), effort=st.integers(0, 2), data=st.data())
def test_any_mix_of_formats_survives_saving_and_the_engines_agree(
    fresh, engines, case, target, effort, data
):
    options = {"overrides": data.draw(T.overrides(case.model)), "effort": effort}
    options["fold_weights"] = data.draw(st.booleans())
    with fresh(case):
        try:
            graph = qfx.quantize(case.model, case.batches, target=target, **options)
        except NothingToQuantize:
            reject()
        T.assert_round_trips(graph, case.batches)
        for engine in engines_for(engines):
            T.assert_engine_agrees(graph, case.batches[:1], engine=engine, strict=True)


class OneStepOff(TorchFunctionMode):
    """Moves each operand of the float model by up to a 128th of its largest value."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        def moved(x):
            if not x.is_floating_point():
                return x
            return x + (torch.rand_like(x) * 2 - 1) * x.abs().max() / 128

        return func(*tree_map_only(torch.Tensor, moved, args), **(kwargs or {}))


@examples(24)
@given(case=T.cases(T.FX_LAYERS), engine=st.sampled_from(ENGINES))
def test_an_engine_is_as_close_to_the_float_model_as_8_bits_allow(fresh, case, engine):
    """No part of qfx sets the bound, so this finds a fault that graph and engine share."""
    with fresh(case), torch.no_grad():
        x = case.batches[0]
        lowered = qfx.lower(qfx.quantize(case.model, [x], effort=0), engine=engine, verify=False)
        torch.manual_seed(0)
        with OneStepOff():
            trials = [case.model(x) for _ in range(8)]
        results = map(tensors_in, [case.model(x), lowered(x), *trials])
        for expected, actual, *noisy in zip(*results, strict=True):
            allowed = 2 * max((y - expected).norm() for y in noisy) + 1e-6
            assert (actual - expected).norm() <= allowed


@examples(20)
@given(
    case=T.cases(shapes=6),
    target=T.targets(),
    engine=st.sampled_from([DynamicOpenVINO, DynamicOpenVINO, DynamicOnnxRuntime]),
    threads=st.integers(1, 2),
)
def test_a_program_with_dynamic_shapes_agrees_at_every_shape(fresh, case, target, engine, threads):
    with fresh(case):
        assert len({x.shape for x in case.batches}) >= 6
        try:
            graph = qfx.quantize(case.model, case.batches, target=target, effort=0)
        except ShapeMismatch:  # `torch.export` fixes some sizes, such as an adaptive pool's input.
            reject()
        T.assert_engine_agrees(graph, case.batches, engine=engine(threads=threads), strict=True)
        verified = qfx.lower(graph, engine=engine(threads=threads), strict=True)
        for x in case.batches:
            verified(x)


@pytest.mark.parametrize("target", TARGETS[1:])
@examples(12)
@given(case=T.cases())
def test_a_gpu_engine_agrees_with_the_graph(fresh, target, case):
    with fresh(case):
        graph = qfx.quantize(case.model, case.batches, target=target, effort=0)
        [engine] = engines_for(target)
        T.assert_engine_agrees(graph, case.batches[:1], engine=engine, strict=True)
