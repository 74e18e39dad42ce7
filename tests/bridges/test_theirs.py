"""torchao's quantizers in our flow, against torchao's own flow."""

import copy
import dataclasses

import pytest
import torch
from hypothesis import given, reject
from torch import nn
from torchao.quantization import pt2e
from torchao.quantization.pt2e import quantizer as ao
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer.embedding_quantizer import EmbeddingQuantizer
from torchao.testing.pt2e import _xnnpack_quantizer as xnn

import qfx
from qfx import testing as T
from qfx.ir.numbers import qdq
from qfx.passes.quantize.annotate import NothingToQuantize
from tests.bridges.quantizers import DRAWN, EVERY_SPEC, KEY, MAKERS, Own, xnnpack
from tests.models import Function, count, images, residual, sqnr, with_statistics
from tests.testing.engines import NO_KERNEL, UNREACHED
from tests.testing.profile import examples

pytestmark = pytest.mark.filterwarnings(NO_KERNEL, UNREACHED, "ignore:.*saturate:qfx.Warning")


def branches():
    def forward(x, stem, left, right, head):
        x = stem(x)
        both = torch.cat([torch.sigmoid(left(x)), right(x) + x], 1)
        return head(nn.functional.max_pool2d(both, 2).view(x.shape[0], -1) * 0.5)

    stem = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU6())
    convs = nn.Conv2d(4, 4, 2, padding="same"), nn.Conv2d(4, 4, 1)
    return with_statistics(Function(forward, stem, *convs, nn.Linear(200, 3)))


def assert_as_in_torchao(model, batches, make):
    ours = qfx.quantize(model, batches, target=make(), effort=0)
    T.assert_same_quantization(T.torchao_reference(model, batches, quantizer=make()), ours, batches)
    return ours


@pytest.mark.parametrize("name", MAKERS)
def test_a_quantizer_gives_what_it_gives_in_torchao_and_the_result_saves(name):
    # X86's quantizer fails on `padding="same"`.
    model, batches = residual() if "x86" in name else branches(), images(2)
    T.assert_round_trips(assert_as_in_torchao(model, batches, MAKERS[name]), batches[:1])


@examples(4)
@given(
    case=T.cases(
        [x for x in T.FX_LAYERS if x not in ("shared", "batch_norm", "dropout")],
        one_batch_size=True,
    ),
    drawn=DRAWN,
)
def test_drawn_quantizers_equal_torchao_on_drawn_models(case, drawn):
    make = MAKERS[drawn] if isinstance(drawn, str) else lambda: drawn
    try:
        theirs = T.torchao_reference(case.model, case.batches, quantizer=make())
        theirs(case.batches[0])
    except Exception:  # torchao's own flow fails on some valid models.
        reject()
    try:
        ours = qfx.quantize(case.model, case.batches, target=make(), effort=0)
    except NothingToQuantize:
        assert not any(map(qdq.is_qdq, theirs.graph.nodes))
    else:
        T.assert_same_quantization(theirs, ours, case.batches)


@pytest.mark.parametrize("name", ["xnnpack", "every spec"])
def test_recovery_lowers_the_error_and_the_result_lowers(name):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3)).eval()
    with torch.no_grad():
        model[2].weight[:, 0, 0, 0] = 1.0  # The other weights then round coarsely.
        model[0].bias.fill_(3.0)[0] = -9
    batches, [unseen] = images(4), images(1)
    graphs = [qfx.quantize(model, batches, target=MAKERS[name](), effort=n) for n in range(3)]
    plain, *recovered = (sqnr(model(unseen), graph(unseen)) for graph in graphs)
    assert min(recovered) > plain + 1
    for engine in ("openvino", "onnxruntime"):
        T.assert_engine_agrees(graphs[1], [unseen], engine=engine, strict=True)


@pytest.mark.parametrize("name", ["composed", "every spec"])
def test_recovery_keeps_every_scale_that_the_quantizer_chose(name):
    model, batches = branches(), images(2)
    graphs = [qfx.quantize(model, batches, target=MAKERS[name](), effort=n) for n in (0, 2)]
    plain, recovered = ([n.args[1:] for n in g.graph.nodes if n.target is qdq.DQ] for g in graphs)
    assert plain == recovered
    assert sqnr(graphs[0](batches[0]), graphs[1](batches[0])) > 20


def test_prepare_takes_a_quantizer_and_copies_calibrate_apart():
    model, batches = branches(), images(2)
    prepared = qfx.prepare(qfx.capture(model, batches[0]), target=EVERY_SPEC)
    copy.deepcopy(prepared)(batches[0] * 100)
    for x in batches:
        prepared(x)
    theirs = T.torchao_reference(model, batches, quantizer=EVERY_SPEC)
    T.assert_same_quantization(theirs, qfx.convert(prepared), batches)


def test_annotations_on_the_graph_are_honoured_or_warned_of():
    model, batches = branches(), images(2)

    def marked():
        graph = torch.export.export(copy.deepcopy(model), (batches[0],)).module()
        dataclasses.replace(EVERY_SPEC, observer=pt2e.MinMaxObserver, symmetric=False).annotate(
            graph
        )
        for node in graph.graph.nodes:
            if KEY in node.meta and node.target is torch.ops.aten.conv2d.default:
                del node.meta[KEY]
        return graph

    theirs = prepare_pt2e(marked(), Own())
    prepared = qfx.prepare(graph := marked(), target=Own())
    for x in batches:
        theirs(x), prepared(x)
    theirs = convert_pt2e(theirs)
    T.assert_same_quantization(theirs, qfx.convert(prepared), batches)
    with pytest.warns(qfx.Warning, match="only a batch size"):
        ours = qfx.quantize(graph, batches, target=Own(), effort=0)
    T.assert_same_quantization(theirs, ours, batches)
    with pytest.warns(qfx.Warning, match="only a quantizer reads"):
        qfx.prepare(graph)
    Own().annotate(program := torch.export.export(model, (batches[0],)))
    with pytest.raises(qfx.Error, match="cannot be kept"):
        qfx.quantize(program, batches, target=Own())


def test_module_names_a_new_module_and_the_callback_work_as_in_torchao():
    class Rebuilding(xnn.XNNPACKQuantizer):
        def transform_for_annotation(self, model):
            return copy.deepcopy(model)

        def prepare_obs_or_fq_callback(self, model, observers):
            observers[next(iter(observers))] = pt2e.FixedQParamsObserver(0.03, 128, torch.uint8)

    config = xnn.get_symmetric_quantization_config()
    ours = assert_as_in_torchao(
        residual(),
        images(2),
        lambda: Rebuilding().set_module_name("stem", config).set_module_name("fc", config),
    )
    assert count(ours, qdq.DQ) < count(
        qfx.quantize(residual(), images(1), target=xnnpack()), qdq.DQ
    )


def test_excluded_layers_stay_in_float_and_a_budget_finds_them():
    model, batches = residual(), images(4)
    q = qfx.quantize(model, batches, target=Own(derived=True), exclude="fc")
    assert count(q, qdq.Q) == 2
    assert "excluded by 'fc'" in str(qfx.inspect(q))
    floor = qfx.compare(model, qfx.quantize(model, batches, target=Own()), batches).sqnr + 1
    q = qfx.quantize(model, batches, target=Own(), budget=qfx.Budget(sqnr=floor, data=batches))
    assert count(q, qdq.Q) < 3


class Stray(Own):
    def annotate(self, model):
        x, *_, last, _ = model.graph.nodes
        last.meta[KEY] = ao.QuantizationAnnotation(output_qspec=ao.SharedQuantizationSpec(x))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (xnn.XNNPACKQuantizer, "quantizes nothing"),
        (lambda: xnn.XNNPACKQuantizer, "not its class"),
        (lambda: xnnpack(is_qat=True), "is_qat=False"),
        (EmbeddingQuantizer, "integer zero point"),
        (Stray, "name annotated edges"),
    ],
)
def test_what_cannot_be_honoured_is_an_error(make, message):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2))
    with pytest.raises(qfx.Error, match=message):
        qfx.quantize(model, torch.randint(9, (4, 3)), target=make())
