"""The engine as its users meet it, with Inductor where that is the subject."""

import concurrent.futures
import copy
import dataclasses
import os
import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn
from torch._dynamo.utils import counters

import qfx
from qfx import passes as P
from qfx.engines.triton import jobs, ops
from qfx.engines.triton.gpu import Gpu
from tests.bridges.quantizers import xnnpack
from tests.engines.triton.engines import ON_GPU, assert_as_exact, kernels_of
from tests.engines.triton.layers import LAYERS
from tests.models import Function, images, residual, sqnr

pytestmark = pytest.mark.usefixtures("no_gradients")


def mlp(width=32):
    return nn.Sequential(nn.Linear(32, width), nn.GELU(), nn.LayerNorm(width), nn.Linear(width, 8))


@pytest.mark.parametrize("target", ["gpu", "gpu-fp8"])
def test_inductor_compiles_a_cnn_once_for_every_size(target):
    model = residual()
    graph = qfx.quantize(model, [*images(), *images(size=16)], target=target)
    fast, before = qfx.lower(graph, inductor=True, strict=True), counters["aot_autograd"]["total"]
    for batch, size in ((16, 12), (1, 20), (33, 8)):
        x = torch.randn(batch, 3, size, 2 * size)[..., ::2]
        assert sqnr(graph(x), fast(x)) > sqnr(model(x), graph(x))
    assert counters["aot_autograd"]["total"] == before + 1
    assert fast(torch.randn(0, 3, 12, 12)).shape == (0, 5)
    report = qfx.inspect(fast)
    assert (report.engine, report.partitions, report.remarks) == ("triton", 1, ())
    assert report.executed_int8_share + report.executed_float8_share == 1
    assert "100.0% by the engine's kernels" in str(report)


def test_an_encoder_is_seven_kernels_a_layer_and_honours_its_mask():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.BertConfig(
        **sizes, vocab_size=99, num_hidden_layers=2, initializer_range=0.2
    )
    model = transformers.BertModel(config, add_pooling_layer=False).eval()

    def tokens(batch, length):
        mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
        return {"input_ids": torch.randint(99, (batch, length)), "attention_mask": mask.long()}

    graph = qfx.quantize(model, [tokens(8, 12) for _ in range(3)], target="gpu")
    each = [ops.PRODUCT, ops.ATTENTION, ops.PRODUCT, ops.NORM, ops.PRODUCT, ops.PRODUCT, ops.NORM]
    assert [node.target for node in kernels_of(graph)] == (each * 2)[:-1]
    fast = qfx.lower(graph, inductor=True, strict=True)
    for x in (tokens(3, 19), tokens(1, 5)):
        exact, ours, theirs = (f(**x).last_hidden_state for f in (model, fast, graph))
        assert sqnr(exact, ours) > sqnr(exact, theirs) - 1.5


def test_a_decoder_generates_the_tokens_of_its_graph():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, vocab_size=99, num_hidden_layers=1, initializer_range=0.2
    )
    prompt = torch.randint(3, 99, (2, 6))
    graph = qfx.quantize(
        transformers.LlamaForCausalLM(config).eval(), {"input_ids": prompt}, target="gpu-w4"
    )
    options = {"max_new_tokens": 5, "do_sample": False, "pad_token_id": 0}
    fast = qfx.lower(graph, strict=True)
    assert torch.equal(fast.generate(prompt, **options), graph.generate(prompt, **options))
    assert qfx.inspect(fast).executed_compressed_share > 0.9


def test_a_cnn_passes_only_8_bits_between_its_kernels():
    from bench.gpu.models import UNet

    graph = qfx.quantize(UNet((8, 16, 32)).eval(), images(size=16), target="gpu")
    *inner, last = kernels_of(graph)
    assert len(inner) == 14
    assert {node.meta["val"].dtype for node in inner} == {torch.int8}
    assert last.args[0].meta["val"].dtype == torch.int8


def test_a_graph_of_torchaos_with_zero_points_runs_on_kernels():
    model, batches = residual(), images()
    graph = qfx.quantize(model, batches, target=xnnpack())
    fast = qfx.lower(graph, engine="triton", inductor=False, strict=True)
    assert_as_exact(fast, graph, model, torch.cat(images(4)))
    assert qfx.inspect(fast).executed_int8_share == 1


@pytest.mark.parametrize("hidden", [False, -torch.inf])
def test_a_query_that_sees_no_key_gives_zeros_in_16_bits_too(hidden):
    def block(x, first, last):
        heads, seen = first(x)[:, None], x[:, None, :, :1] + x[:, None, None, :, 0] > -3
        mask = torch.where(seen, 0, hidden) if hidden else seen
        return last(nn.functional.scaled_dot_product_attention(heads, heads, heads, mask))

    model, x = Function(block, nn.Linear(32, 32), nn.Linear(32, 8)), torch.randn(4, 9, 32)
    graph = qfx.quantize(model, x, target="gpu-w8")
    fast = qfx.lower(graph, precision="float16", verify=False, inductor=False)
    x[1, 2, 0] = -9
    assert sqnr(graph(x)[1, 0, 2], fast(x)[1, 0, 2]) > 50 and sqnr(graph(x), fast(x)) > 50


def test_a_graph_that_is_fused_already_lowers_too():
    model, x = mlp(), torch.randn(64, 32)
    graph = qfx.quantize(model, x, target="gpu")
    fused = qfx.Pipeline([P.FuseLayers(), P.FuseNorms(), P.NarrowFloats()])(graph).graph_module
    fast = qfx.lower(fused, inductor=False, strict=True)
    assert_as_exact(fast, graph, model, x)
    assert qfx.inspect(fast).executed_int8_share == qfx.inspect(fused).int8_share == 1


def test_the_backend_compiles_a_graph():
    graph, x = qfx.quantize(mlp(), torch.randn(64, 32), target="gpu"), torch.randn(9, 32)
    fast = torch.compile(graph, backend="qfx_triton", options={"strict": True}, fullgraph=True)
    assert sqnr(graph(x), fast(x)) > 35


def test_float_work_is_in_float16_unless_it_could_overflow():
    model, x = mlp(), torch.randn(64, 32)
    fast = qfx.lower(graph := qfx.quantize(model, x, target="gpu"), inductor=False, strict=True)
    assert not torch.equal(fast(x), qfx.lower(graph, inductor=False, precision="float32")(x))
    assert qfx.inspect(fast).remarks == ()
    model[0].weight *= 1e4
    fast = qfx.lower(graph := qfx.quantize(model, x, target="gpu"), inductor=False, strict=True)
    fast(torch.zeros_like(x))  # A warm-up does not show it.
    assert_as_exact(fast, graph, model, x)
    assert "not in float16, because '0' (linear) reaches" in qfx.inspect(fast).remarks[0]


def test_float_work_is_not_in_16_bits_where_that_loses_the_result():
    first, last = nn.Linear(32, 32), nn.Linear(32, 8)
    first.bias += 3000
    model, x = Function(lambda x, f, g: g(f(x) - f(x.flip(0))), first, last), torch.randn(64, 32)
    fast = qfx.lower(graph := qfx.quantize(model, x, target="gpu"), inductor=False, strict=True)
    assert_as_exact(fast, graph, model, x)
    assert "not in float16, because its result was" in qfx.inspect(fast).remarks[0]


def test_a_wrong_kernel_is_found_and_not_counted(monkeypatch):
    graph, x = qfx.quantize(residual(), images(), target="gpu"), images(1)[0]
    monkeypatch.setattr(jobs, "_numbers", lambda options: (0.0, *map(float, options.limits)))
    fast = qfx.lower(graph, inductor=False)
    with pytest.warns(qfx.Warning, match="PyTorch, not triton, .* wrongly"):
        assert sqnr(graph(x), fast(x)) > 45
    assert qfx.inspect(fast).executed_int8_share == 0


def test_nan_comes_out_in_its_own_sample_alone():
    graph, x = qfx.quantize(residual(), images(), target="gpu"), images(1)[0]
    fast = qfx.lower(graph, inductor=False, strict=True)
    clean, x[1, 2, 3, 4] = fast(x), torch.nan
    assert fast(x)[1].isnan().all() and torch.equal(fast(x)[[0, 2, 3]], clean[[0, 2, 3]])


def test_writes_data_dependent_sizes_and_random_numbers_stay_in_the_one_part():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.calls = nn.Linear(16, 16), nn.Buffer(torch.zeros(()))

        def forward(self, x, total):
            self.calls.add_(1)
            old, y = total.clone().flatten(), self.layer(x)
            total.add_(y)
            return old, y[x > 0] * self.calls

    x, ours, theirs = torch.randn(8, 16), torch.ones(8, 16), torch.ones(8, 16)
    graph = qfx.quantize(Model(), [(x, ours.clone())], target="gpu")
    fast = qfx.lower(graph, inductor=True, strict=True)
    if ON_GPU:  # It writes to the tensors that it is given only where it runs.
        x, ours, theirs, graph = x.cuda(), ours.cuda(), theirs.cuda(), graph.cuda()
    for _ in range(3):
        torch.testing.assert_close((fast(x, ours), ours), (graph(x, theirs), theirs))
    noisy = Function(lambda x, f: f(x) + torch.rand_like(x), nn.Linear(16, 16))
    fast = qfx.lower(qfx.quantize(noisy, x.cpu(), target="gpu"), inductor=False, strict=True)
    assert len({fast(x).sum().item() for _ in range(4)}) == 4
    assert "is random" in qfx.inspect(fast).remarks[0]


def test_several_threads_get_their_own_results():
    fast, xs = (
        qfx.lower(qfx.quantize(mlp(), torch.randn(64, 32), target="gpu"), inductor=False),
        torch.randn(12, 40, 32),
    )
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(fast, xs))
    assert all(torch.equal(y, fast(x)) for x, y in zip(xs, results, strict=True))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("target", ["gpu", "gpu-w4"])
def test_a_model_in_16_bits_runs_in_them(dtype, target):
    model, shape = LAYERS["attention"]
    model, x = copy.deepcopy(model).to(dtype), torch.randn(2, *shape).to(dtype)
    fast = qfx.lower(graph := qfx.quantize(model, x, target=target), inductor=False, strict=True)
    assert fast(x).dtype == dtype and sqnr(graph(x), fast(x)) > 25


@pytest.mark.parametrize(
    "target, reason",
    [("cpu-dynamic", "one scale that calibration found"), ("ryzenai-int16", "8 bits")],
)
def test_a_layer_without_a_kernel_is_named_and_is_right(target, reason):
    graph, x = (
        qfx.quantize(nn.Linear(32, 8), torch.randn(64, 32), target=target),
        torch.randn(9, 32),
    )
    with pytest.warns(qfx.Warning, match=f"triton computes in float .*{reason}"):
        fast = qfx.lower(graph, engine="triton", inductor=True, strict=True)
    assert sqnr(graph(x), fast(x)) > 50
    assert qfx.inspect(fast).executed_int8_share == 0


FNUZ = qfx.Spec(dtype=torch.float8_e4m3fnuz)
MI300 = dataclasses.replace(qfx.get_target("gpu-fp8"), activation=FNUZ, weight=FNUZ)


@pytest.mark.parametrize(
    "architecture, target, remedy",
    [
        ("sm_80", "gpu-fp8", "'gpu'"),
        ("sm_90", MI300, "'gpu-fp8'"),
        ("sm_75", "gpu", "tensorrt"),
    ],
)
def test_a_format_that_the_gpu_lacks_is_an_error_at_once(architecture, target, remedy, monkeypatch):
    graph = qfx.quantize(mlp(), torch.randn(64, 32), target=target)
    monkeypatch.setattr(Gpu, "of", lambda device: Gpu(architecture, 100, 1 << 16))
    with pytest.raises(qfx.Error, match=f"{architecture}.*{remedy}"):
        qfx.lower(graph, engine="triton")


def test_without_a_gpu_the_error_names_the_ways_out():
    code = "import qfx, torch; graph = qfx.capture(torch.nn.ReLU(), torch.ones(2))\n"
    code += "qfx.lower(graph, engine='triton')"
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert "qfx.errors.Error: The triton engine needs a GPU" in run.stderr


@pytest.mark.parametrize("options", [{"precision": "int8"}, {"threads": 2}])
def test_a_wrong_option_is_an_error(options):
    with pytest.raises(qfx.Error, match=r"triton.*(precision is one of|no option)"):
        qfx.lower(qfx.quantize(mlp(), torch.randn(64, 32), target="gpu"), **options)
