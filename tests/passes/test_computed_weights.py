"""Layers whose weights are computed from the input."""

import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

import qfx
from tests.models import Function, sqnr
from tests.testing.engines import NO_KERNEL


def grouped(op):
    def forward(x, make):
        kernels = make(x.mean((2, 3))).reshape(-1, 1, 3, 3)
        return op(x.flatten(0, 1)[None], kernels, groups=kernels.shape[0])

    return forward


FORWARDS = {
    "grouped conv": grouped(functional.conv2d),
    "grouped transposed conv": grouped(functional.conv_transpose2d),
    "conv": lambda x, make: functional.conv2d(x, make(x.mean((2, 3))).reshape(-1, 4, 3, 3)),
    "transposed conv": lambda x, make: functional.conv_transpose2d(
        x, make(x.mean((2, 3))).reshape(-1, 4, 3, 3).transpose(0, 1)
    ),
    "linear": lambda x, make: functional.linear(x.flatten(2), make(x.mean((2, 3)))),
    "matmul": lambda x, make: x.flatten(2) @ make(x.mean((2, 3))).T,
}


@pytest.mark.filterwarnings(NO_KERNEL)
@pytest.mark.parametrize("target", ["cpu", "cpu-avx2", "tensorrt", "qnnpack", "ryzenai-int8"])
@pytest.mark.parametrize("name", FORWARDS)
@torch.no_grad()
def test_a_computed_kernel_serves_any_batch_size(name, target):
    model = Function(FORWARDS[name], nn.Linear(4, 36))
    graph = qfx.quantize(model, [torch.randn(4, 4, 6, 6) for _ in range(8)], target=target)
    assert qfx.inspect(graph).int8_share == 1
    runs = [graph, qfx.lower(graph, strict=True)] if target == "cpu" else [graph]
    for x in (torch.randn(size, 4, 6, 6) for size in (1, 4, 7)):
        assert min(sqnr(model(x), run(x)) for run in runs) > 20


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("stride, padding, dilation", [(1, 0, 1), (2, 1, 1), (3, 2, 2)])
@torch.no_grad()
def test_a_group_for_each_sample_is_exported(tmp_path, transposed, stride, padding, dilation):
    def forward(x, make):
        kernels = make(x.mean((2, 3)))
        options = {"stride": stride, "padding": padding, "dilation": dilation}
        options |= {"groups": x.shape[0], "bias": kernels[:, :3].flatten()}
        if transposed:
            op, kernels = functional.conv_transpose2d, kernels.reshape(-1, 3, 3, 2)
            options["output_padding"] = stride - 1
        else:
            op, kernels = functional.conv2d, kernels.reshape(-1, 4, 3, 2)
        return op(x.flatten(0, 1)[None], kernels, **options)

    model, path = Function(forward, nn.Linear(4, 72)), tmp_path / "model.onnx"
    batches = [torch.randn(4, 4, 7, 6) for _ in range(8)]
    for graph, least in ((qfx.capture(model, batches[0]), 100), (qfx.quantize(model, batches), 20)):
        qfx.export(graph, path)
        session = onnxruntime.InferenceSession(path)
        for x in (torch.randn(size, 4, 7, 6) for size in (1, 5)):
            [result] = session.run(None, {session.get_inputs()[0].name: x.numpy()})
            assert sqnr(model(x), torch.from_numpy(result)) > least
