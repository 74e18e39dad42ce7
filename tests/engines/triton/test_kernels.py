"""Each branch of each kernel, against the Q/DQ graph."""

import copy
import dataclasses

import pytest
import torch
from torch import nn

import qfx
from qfx import testing as T
from qfx.engines.triton import ops, tiles
from qfx.engines.triton.gpu import Gpu
from tests.engines.triton.engines import DEVICE, KERNELS_ALONE, assert_as_exact, kernels_of
from tests.engines.triton.layers import LAYERS
from tests.models import Experts, Function, sqnr

ASYMMETRIC = dataclasses.replace(
    qfx.get_target("gpu"), activation=qfx.Spec(dtype=torch.uint8), weight=qfx.Spec(axis=0)
)
pytestmark = pytest.mark.usefixtures("no_gradients")


def quantized(name, target):
    model, shape = LAYERS[name]
    return qfx.quantize(model, [torch.randn(8, *shape) for _ in range(2)], target=target)


@pytest.mark.parametrize(
    "target",
    ["gpu", "gpu-fp8", "gpu-w8", ASYMMETRIC],
    ids=lambda x: x if isinstance(x, str) else "asymmetric",
)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_agrees_with_its_graph(name, target):
    (model, shape), graph = LAYERS[name], quantized(name, target)
    x = torch.randn(3, *shape)
    # Two or three roundings of a value in a thousand go the other way.
    assert sqnr(graph(x), qfx.lower(graph, engine=KERNELS_ALONE)(x)) > sqnr(model(x), graph(x)) + 6
    assert_as_exact(
        qfx.lower(graph, inductor=False, verify=False, precision="float16"), graph, model, x
    )


@pytest.mark.parametrize("rows", [1, 3, 40])
@pytest.mark.parametrize("symmetric, block", [(False, 64), (True, 32), (False, 16), (False, 192)])
def test_four_bit_weights_are_multiplied_as_they_are_stored(rows, symmetric, block):
    dtype = torch.int4 if symmetric else torch.uint4
    weight = qfx.Spec(dtype=dtype, symmetric=symmetric, block_size=block)
    target = dataclasses.replace(qfx.get_target("gpu-w4"), weight=weight)
    graph = qfx.quantize(nn.Linear(384, 50), torch.randn(64, 384), target=target, effort=0)
    [kernel], x = kernels_of(graph), torch.randn(rows, 384)
    assert kernel.args[1].meta["val"].nbytes == 384 * 50 // 2
    assert sqnr(graph(x), qfx.lower(graph, engine=KERNELS_ALONE)(x)) > 100
    assert (
        sqnr(graph(x), qfx.lower(graph, inductor=False, verify=False, precision="float16")(x)) > 60
    )


@pytest.mark.parametrize("target", ["gpu", "gpu-fp8", "cpu-vnni", "qnnpack"])
def test_a_product_of_two_activations_takes_any_length(target):
    model = Function(lambda x: (x[:, :1].mT @ x).relu() @ x.mT)
    data = [torch.randn(2, 3, n, 24) + 0.5 for n in (5, 9)]
    graph = qfx.quantize(model, data, target=target)
    fast = qfx.lower(graph, engine=KERNELS_ALONE)
    assert qfx.inspect(fast).in_float == ()
    for length in (1, 16, 37):
        T.assert_engine_agrees(graph, torch.randn(2, 3, length, 24), engine=KERNELS_ALONE)


@pytest.mark.parametrize("name", ["deep", "residual", "mlp", "gated", "causal", "depthwise"])
def test_every_tile_that_may_be_chosen_gives_the_same_result(name, monkeypatch):
    """With the tiles of this GPU or, on the interpreter, with an H100's."""
    graph, x = quantized(name, "gpu"), torch.randn(5, *LAYERS[name][1])
    expected, used = qfx.lower(graph, engine=KERNELS_ALONE)(x), set()
    ladder, hopper = tiles.ladder, Gpu("sm_90", 132, 227 << 10)

    def as_on_gpu(job):
        own = copy.copy(job)
        own.form = (
            dataclasses.replace(job.form, gpu=hopper) if job.form.gpu.interpreted else job.form
        )
        return ladder(own)

    monkeypatch.setattr(tiles, "ladder", as_on_gpu)
    for rung in range(5):

        def choose(job, own, rung=rung):
            used.add(tile := own[min(rung, len(own) - 1)].tile)
            return tile

        monkeypatch.setattr(tiles, "choose", choose)
        assert sqnr(expected, qfx.lower(graph, engine=KERNELS_ALONE)(x)) > 60
    assert len(used) > 1


def test_attention_to_nothing_gives_zeros_and_the_lowest_float_hides_all_alike():
    levels = torch.tensor([0, -torch.inf, torch.finfo().min])

    def attend(x, kinds, first, last):
        heads = first(x).unflatten(-1, (2, 16)).transpose(1, 2)
        y = nn.functional.scaled_dot_product_attention(heads, heads, heads, levels[kinds])
        return last(y.transpose(1, 2).flatten(2))

    model = Function(attend, nn.Linear(32, 32), nn.Linear(32, 8))
    x, kinds = torch.randn(3, 7, 32), torch.zeros(3, 1, 1, 7, dtype=torch.long)
    graph = qfx.quantize(model, [(x, kinds)], inputs=tuple, target="gpu")
    kinds[0], kinds[1], kinds[2, ..., 1:] = 1, 2, 1
    assert ops.ATTENTION in [node.target for node in kernels_of(graph)]
    assert sqnr(graph(x, kinds), qfx.lower(graph, engine=KERNELS_ALONE)(x, kinds)) > 50


@pytest.mark.parametrize("target", ["gpu-w8", "gpu-w4", "gpu-fp8", "cpu-w8"])
@torch.no_grad()
def test_experts_are_one_kernel_that_is_right_for_few_rows_and_many(target):
    model = Experts(64, 48 if "w4" in target else 40).to(DEVICE)
    graph = qfx.quantize(model, torch.randn(8, 64), target=target, effort=0)
    assert [node.target for node in kernels_of(graph)] == [ops.EXPERTS] * 2
    fast = qfx.lower(graph, engine=KERNELS_ALONE)
    for count in (1, 11, 130):
        assert sqnr(graph(x := torch.randn(count, 64, device=DEVICE)), fast(x)) > 60
