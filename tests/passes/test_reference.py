"""The "qnnpack" target against PyTorch's FX reference flow and torchao's PT2E flow, to the bit."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import qfx
from qfx import passes as P
from qfx.ir.numbers import qdq
from qfx.testing import fx_reference, torchao_reference
from tests.models import count, images, with_statistics

aten = torch.ops.aten
ORACLES = pytest.mark.parametrize("oracle", [fx_reference, torchao_reference])


@functools.cache
def resnet18():
    torch.manual_seed(0)
    model, batches = with_statistics(torchvision.models.resnet18()), images(2, 2, 32)
    prepared = qfx.prepare(qfx.capture(model, batches[0]), target="qnnpack")
    outputs = [prepared(x) for x in batches]
    return model, batches, prepared, outputs, qfx.convert(prepared)


@ORACLES
@torch.no_grad()
def test_resnet18_is_equal_after_prepare_and_after_convert(oracle):
    model, batches, _, outputs, quantized = resnet18()
    theirs = []
    reference = oracle(model, batches, observed=theirs.append)
    assert len(theirs) == len(outputs)
    assert all(map(torch.equal, outputs, theirs))
    for x in (*batches, *images(1, 2, 32)):
        assert torch.equal(quantized(x), reference(x))
    assert not torch.equal(quantized(x), model(x))


def test_resnet18_has_the_references_counts_and_only_integer_weights():
    quantized = resnet18()[-1]
    assert count(quantized, qdq.Q) == 33
    assert count(quantized, qdq.DQ_PER_CHANNEL) == 21
    assert {x.dtype for x in quantized.state_dict().values() if x.ndim == 4} == {torch.int8}


def test_max_pool_has_one_observer_instance_on_both_sides():
    prepared = resnet18()[2]
    [pool] = prepared.graph.find_nodes(op="call_function", target=aten.max_pool2d.default)
    before, [after] = pool.args[0], pool.users
    assert before is not after
    assert prepared.get_submodule(before.target) is prepared.get_submodule(after.target)


class ConvThenSharers(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3)

    def forward(self, x):
        return torch.mean(F.hardtanh(F.adaptive_avg_pool2d(self.conv(x), (1, 1))))


def counts(graph):
    return [count(graph, op) for op in (qdq.Q, qdq.DQ, qdq.Q_PER_CHANNEL, qdq.DQ_PER_CHANNEL)]


@pytest.mark.parametrize("fold", [True, False])
@pytest.mark.parametrize(
    ("make", "pairs"), [(lambda: nn.Sequential(nn.Conv2d(3, 3, 3)), 2), (ConvThenSharers, 5)]
)
@torch.no_grad()
def test_small_models_have_the_references_pairs_and_outputs(make, pairs, fold):
    model, batches = make().eval(), images()
    quantized = qfx.quantize(model, batches, target="qnnpack", fold_weights=fold)
    assert counts(quantized) == [pairs, pairs, 0 if fold else 1, 1]
    grids = [node.args[1:3] for node in quantized.graph.nodes if node.target is qdq.Q]
    assert len(set(grids[1:])) == 1
    assert grids[0] != grids[1]
    for oracle in (fx_reference, torchao_reference):
        assert torch.equal(quantized(batches[0]), oracle(model, batches)(batches[0]))


def annotate_convs(graph):
    activation = qfx.Spec(dtype=torch.uint8)
    weight = qfx.Spec(symmetric=True)
    for node in graph.graph.nodes:
        if node.target is aten.conv2d.default:
            qfx.annotate(node, inputs={"input": activation, "weight": weight}, output=activation)


@torch.no_grad()
def test_a_users_own_annotation_pass_quantizes_only_what_it_marks():
    model, batches = ConvThenSharers().eval(), images()
    steps = [annotate_convs, P.InsertObservers(), P.Calibrate(batches)]
    pipeline = qfx.Pipeline([*steps, P.InsertQDQ(fold_weights=False)])
    quantized = pipeline(qfx.capture(model, batches[0])).graph_module
    assert counts(quantized) == [3, 3, 0, 0]

    def rounded(x, seen, **options):
        observer = torch.ao.quantization.MinMaxObserver(**options)
        observer(seen)
        scale, zero_point = observer.calculate_qparams()
        bounds = observer.quant_min, observer.quant_max
        return torch.fake_quantize_per_tensor_affine(x, float(scale), int(zero_point), *bounds)

    by_hand, seen = copy.deepcopy(model), torch.cat(batches)
    weight = by_hand.conv.weight
    weight.copy_(rounded(weight, weight, dtype=torch.qint8, qscheme=torch.per_tensor_symmetric))
    by_hand.conv.register_forward_hook(lambda _, x, y: rounded(y, model.conv(seen)))
    assert torch.equal(quantized(batches[0]), by_hand(rounded(batches[0], seen)))
