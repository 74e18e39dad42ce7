"""Decompositions, and the ops that `test_cpu_converters.py` leaves out."""

import json
import math
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest
import torch
import torch.nn.functional as F

import qfx
from qfx.converters import Builder
from qfx.converters.table import dry_run
from qfx.engines.onnx.builder import OnnxBuilder
from qfx.engines.plan import specialize
from tests.converters import harness
from tests.converters.cases import SELDOM
from tests.models import Function

EVERYDAY = """index_put index_copy slice_scatter gather scatter topk argsort logsumexp log1p fmod
    masked_fill nn.functional.selu nn.functional.embedding_bag grid_sampler_2d isclose""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", SELDOM)
def test_seldom_case_agrees_with_the_model(name):
    x = harness.sample(name, 2)
    lowered = qfx.lower(harness.captured(name), engine="onnxruntime", strict=True, verify=False)
    with torch.no_grad():
        torch.testing.assert_close(lowered(x), SELDOM[name][0](x), rtol=1e-4, atol=1e-4)


def test_seeded_samples_of_pytorchs_database_run_rightly(tmp_path):
    """In a new process, as importing the database freezes PyTorch's global flags."""
    file = tmp_path / "results"
    command = [
        sys.executable,
        "-m",
        "bench.coverage.ops",
        *EVERYDAY,
        "--most",
        "2",
        "--results",
        file,
    ]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, capture_output=True)
    found = [json.loads(line) for line in file.read_text().splitlines()]
    assert len(found) == 2 * len(EVERYDAY)
    assert [row for row in found if set(row[2]) != {"runs"}] == []


@pytest.mark.parametrize("name", ["scatters", "orders", "decomposed", "bags"])
@torch.no_grad()
def test_an_exported_file_takes_another_batch_size(name, tmp_path):
    qfx.export(harness.captured(name), path := tmp_path / "a.onnx", verify=False)
    session, x = onnxruntime.InferenceSession(path), harness.sample(name, 5)
    actual = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    expected = harness.EVERY[name][0](x)
    torch.testing.assert_close([*map(torch.from_numpy, actual)], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("engine", ["openvino", "onnxruntime"])
def test_extremes_and_sorts_treat_nan_infinity_and_ties_as_pytorch_does(engine):
    model = Function(
        lambda x: [x.amax(1), (-x).amin(1), x.argmax(1), *x.sort(stable=True), x.hypot(x[:1])]
    )
    x = torch.randint(3, (3, 40)).float()
    x[0], x[1, 7], x[1, 9] = -math.inf, math.nan, math.inf
    lowered = qfx.lower(qfx.capture(model, x), engine=engine, strict=True, verify=False)
    torch.testing.assert_close(lowered(x), model(x), equal_nan=True)


def test_openvino_writes_an_output_that_is_picked_from_joined_inputs():
    model, x = Function(lambda a, b: torch.cat([a, b])[torch.tensor([1])]), torch.randn(2, 1)
    program = torch.export.export(model, tuple(map(torch.clone, x)))
    torch.testing.assert_close(qfx.lower(program, engine="openvino", verify=False)(*x), x[1])


def test_an_op_whose_decomposition_fails_stays_whole_and_names_the_cause():
    model, x = Function(lambda x: torch.special.multigammaln(x.exp() + 1, 2)), torch.randn(2, 3)
    with pytest.warns(qfx.Warning, match="in its decomposition, .* no converter for aten.lgamma"):
        lowered = qfx.lower(qfx.capture(model, x))
    assert [op.op for op in qfx.inspect(lowered).in_pytorch] == ["special_multigammaln"]
    torch.testing.assert_close(lowered(x), model(x))


def test_a_builder_without_the_later_primitives_declines_only_what_needs_them():
    later = ("trigonometric", "bitwise_and", "top_k", "scatter", "take_along", "cumsum")
    first_release = type("Old", (OnnxBuilder,), {name: getattr(Builder, name) for name in later})

    def function(x):
        at = x.argmax(1, keepdim=True)
        return (
            x.tan(),
            at.bitwise_and(1),
            x.sort(),
            x.scatter(1, at, 0),
            x.gather(1, at),
            F.selu(x.cumsum(1)),
        )

    graph = qfx.capture(Function(function), torch.randn(2, 3))
    reasons, _ = dry_run(specialize(graph, ((2, 3),), torch.device("cpu")), first_release())
    assert [why for node, why in reasons.items() if "getitem" not in node.name] == [
        f"ONNX has no {what}"
        for what in ("tan", "operations on the bits of integers", "sorting", "scatter")
    ]


def test_pads_running_extremes_and_searches_take_lengths_that_vary(tmp_path):
    def ops(x, y):
        padded = F.pad(x, (y.shape[1] - 4, 1), value=0.5)
        return [padded, x.cummax(1).values, torch.searchsorted(x.abs().cumsum(1), y)]

    example, free = (torch.randn(2, 6), torch.randn(2, 5)), {"args[0]": [1], "args[1]": [1]}
    graph = qfx.capture(Function(ops), example, dynamic_shapes=free)
    qfx.export(graph, path := tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(path)
    for a, b in ((6, 5), (9, 2), (4, 7)):
        inputs = torch.randn(2, a), 3 * torch.rand(2, b)
        given = {own.name: x.numpy() for own, x in zip(session.get_inputs(), inputs, strict=True)}
        torch.testing.assert_close([*map(torch.from_numpy, session.run(None, given))], ops(*inputs))
