"""Our targets in torchao's flow, against our own flow."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

import qfx
from qfx import testing as T
from qfx.ir.numbers import qdq
from tests.models import Function, count, images, residual, sqnr
from tests.testing.engines import NO_KERNEL, TARGETS, UNREACHED, engines_for
from tests.testing.profile import examples

pytestmark = pytest.mark.filterwarnings(NO_KERNEL, UNREACHED)

BOTH_GPU_ENGINES = [*TARGETS[1].marks, *TARGETS[2].marks]


def in_pytorchs_layout(steps):
    """We calibrate CNNs channels last, which changes a conv's last bits."""

    def contiguous(graph):
        graph.apply(
            lambda m: [setattr(x, "data", x.data.contiguous()) for x in m.parameters(False)]
        )

    at = [type(step) for step in steps].index(qfx.passes.InsertObservers) + 1
    return [*steps[:at], contiguous, *steps[at:]]


def assert_as_in_qfx(model, batches, target, **options):
    ours = qfx.quantize(
        model, batches, target=target, effort=0, passes=in_pytorchs_layout, **options
    )
    theirs = T.torchao_reference(model, batches, quantizer=qfx.Quantizer(target, **options))
    T.assert_same_quantization(ours, theirs, batches)
    return theirs


@pytest.mark.parametrize("target", ["cpu-avx2", "cpu-dynamic", "qnnpack", "tensorrt"])
def test_a_target_gives_what_it_gives_in_qfx(target):
    assert_as_in_qfx(residual(), images(2), target)


def test_a_tensor_can_be_both_operands_and_layers_can_be_excluded():
    model = Function(
        lambda x, a, b: b((y := a(x)) @ y), torch.nn.Linear(4, 4), torch.nn.Linear(4, 2)
    )
    theirs = assert_as_in_qfx(model, [torch.randn(2, 4, 4)], "cpu", exclude="part1")
    assert count(theirs, qdq.DQ_PER_CHANNEL) == 1


@examples(4)
@given(
    case=T.cases(
        [x for x in T.FX_LAYERS if x not in ("shared", "batch_norm", "dropout")],
        one_batch_size=True,
    ),
    target=T.targets(),
)
def test_drawn_targets_equal_qfx_on_drawn_models(case, target):
    batches = [torch.randn_like(x) for x in case.batches]
    assert_as_in_qfx(case.model, batches, target)


@pytest.mark.parametrize("target", ["cpu", pytest.param("migraphx", marks=BOTH_GPU_ENGINES)])
def test_training_moves_every_weight_and_the_result_lowers_in_int8(target):
    """Preparing takes torchao a minute, and the two GPU targets give this model the same graph."""
    batches, model = images(), residual().train()
    any_batch = ({0: torch.export.Dim.DYNAMIC},)
    graph = torch.export.export(model, (batches[0],), dynamic_shapes=any_batch).module()
    graph = prepare_qat_pt2e(graph, qfx.Quantizer(target))
    fresh, optimizer = copy.deepcopy(graph), torch.optim.SGD(graph.parameters(), 0.01)
    for x in batches:
        graph(x).square().mean().backward()
        optimizer.step()
    assert all(x.grad.any() for x in graph.parameters() if x.ndim > 1)
    fresh.load_state_dict(graph.state_dict())
    trained = move_exported_model_to_eval(convert_pt2e(fresh))
    assert count(trained, torch.ops.aten.batch_norm.default) == 0
    assert count(trained, qdq.Q) == count(qfx.quantize(model, batches, target=target), qdq.Q)
    assert qfx.inspect(trained).int8_share == 1
    for engine in engines_for(target) + ([] if target == "cpu" else engines_for("tensorrt")):
        T.assert_engine_agrees(trained, images(1), engine=engine, strict=True)


class Counts(torch.nn.BatchNorm2d):
    """What `convert_pt2e` leaves of a trained subclass of batch norm, such as timm's."""

    def forward(self, x):
        self.num_batches_tracked.add_(1)
        return x.relu()


def test_a_batch_norms_leftover_counter_does_not_stay_in_pytorch():
    [x] = images(1)
    graph = torch.export.export(torch.nn.Sequential(Counts(3)), (x,)).module()
    assert torch.equal(qfx.lower(graph, strict=True)(x), x.relu())


def test_a_target_that_torchaos_flow_cannot_follow_is_an_error():
    with pytest.raises(qfx.Error, match=r"Use `qfx\.quantize`"):
        qfx.Quantizer("ryzenai")


@pytest.mark.filterwarnings("ignore:.*saturate:qfx.Warning")
def test_the_pages_examples_run():
    page = (Path(__file__).parents[2] / "docs" / "quantizers.md").read_text(encoding="utf-8")
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))
    [x, *_] = batches = [torch.randn(16, 8) for _ in range(3)]
    scope = {"model": model, "batches": batches, "labels": torch.randint(3, (3, 16))}
    exec("".join(re.findall(r"```python\n(.*?)```", page, flags=re.DOTALL)), scope)
    with torch.no_grad():
        assert min(sqnr(model(x), scope[name](x)) for name in ("fast", "trained")) > 25


def test_torchao_is_optional():
    code = "import sys; sys.modules['torchao'] = None; from qfx import *; import qfx; qfx.Quantizer"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "qfx.Quantizer needs torchao" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("between", [torch.nn.Identity(), torch.nn.ReLU()], ids=["conv", "relu"])
@torch.no_grad()
def test_a_batch_norm_keeps_its_eps_through_training(between):
    layers = torch.nn.Conv2d(3, 16, 3, bias=False), between, torch.nn.BatchNorm2d(16, eps=1e-3)
    model, xs = (
        torch.nn.Sequential(*layers, torch.nn.Conv2d(16, 8, 1)),
        torch.randn(9, 8, 3, 9, 9) / 20,
    )
    model[2].running_mean[:], model[2].running_var[:] = model[:2](xs[0]).mean(), 3e-4
    graph = torch.export.export(copy.deepcopy(model), (xs[0],)).module()
    graph = prepare_qat_pt2e(graph, qfx.Quantizer("cpu"))
    for x in xs[:8]:
        graph(x), model(x)
    trained = qfx.lower(move_exported_model_to_eval(convert_pt2e(graph)), strict=True)
    assert sqnr(model.eval()(xs[8]), trained(xs[8])) > 25
