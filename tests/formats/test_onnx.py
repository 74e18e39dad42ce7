import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import torch
import torchvision

import qfx
from qfx.formats import onnx_file
from qfx.formats.onnx_import import import_onnx
from tests.models import residual, sqnr, with_statistics


def run(path, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    return torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])


def write(path, body, opset=19, shape="N, 4, 9, 8", **weights):
    header = f'<ir_version: 9, opset_import: ["": {opset}]>'
    model = onnx.parser.parse_model(f"{header} g (float[{shape}] x) => (y) {{ {body} }}")
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    for name, value in weights.items():
        array = torch.randn(value).numpy() if isinstance(value, tuple) else np.array(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, path / "model.onnx")
    return path / "model.onnx"


POOL = "kernel_shape=[3, 3], strides=[2, 2]"
OPS = {
    "conv, uneven": ("y = Conv<pads=[0, 1, 2, 0], group=2>(x, w)", {"w": (6, 2, 3, 2)}),
    "conv, upper": ('y = Conv<auto_pad="SAME_UPPER", strides=[2, 2]>(x, w)', {"w": (2, 4, 3, 3)}),
    "conv, lower": ('y = Conv<auto_pad="SAME_LOWER">(x, w, b)', {"w": (2, 4, 2, 2), "b": (2,)}),
    "max pool, ceil": (f"y = MaxPool<{POOL}, ceil_mode=1>(x)", {}),
    "max pool, uneven": (f"y = MaxPool<{POOL}, pads=[0, 0, 2, 1]>(x)", {}),
    "avg pool": (f"y = AveragePool<{POOL}, pads=[1, 1, 1, 1]>(x)", {}),
    "avg pool, uneven": (f"y = AveragePool<{POOL}, pads=[0, 0, 1, 1]>(x)", {}),
    "avg pool, counted": (f"y = AveragePool<{POOL}, pads=[0,0,1,1], count_include_pad=1>(x)", {}),
    "global pools": ("a = GlobalMaxPool(x) b = GlobalAveragePool(x) y = Sum(a, b, a)", {}),
    "gemm": (
        "f = Flatten(x) y = Gemm<alpha=0.5, beta=2.0>(f, w, c)",
        {"w": (288, 3), "c": (1, 3)},
    ),
    "clips": ("a = Clip(x, , h) b = Clip(x, l) y = Sub(a, b)", {"l": -0.5, "h": 0.5}),
    "gates": ("a = HardSigmoid(x) b = LeakyRelu(x) c = Tanh(b) y = Max(a, c)", {}),
    "scalars": ("a = Div(k, x) b = Pow(x, k) c = Sub(k, b) y = Min(a, c)", {"k": 2.0}),
    "softmax": ("a = Softmax<axis=1>(x) y = LogSoftmax(a)", {}),
    "reverse": (
        "y = Slice(x, s, e, a, t)",
        {"s": [-2, 7], "e": [-99, 2], "a": [2, -1], "t": [-2, -1]},
    ),
    "split": ("a, b = Split<axis=2, num_outputs=2>(x) y = Concat<axis=2>(b, a)", {}),
    "gather": ("y = Gather<axis=-2>(x, i)", {"i": [[0, -1], [3, 3]]}),
    "pad": ('y = Pad<mode="reflect">(x, p, , a)', {"p": [1, 2, 0, 3], "a": [2, -1]}),
    "reshape": (
        "r = Reshape(x, s) u = Unsqueeze(r, a) y = Squeeze(u, b)",
        {"s": [0, -1, 8], "a": [-1, 1], "b": [1]},
    ),
    "reduce": ("a = ReduceSum<keepdims=0>(x, i) y = ReduceMax(a, i)", {"i": [-1]}),
    "range": (
        "s = Shape(x) n = Gather(s, zero) r = Range(zero, n, one) i = Mul(r, stride) "
        "flat = Reshape(x, rest) y = Gather(flat, i)",
        {"zero": 0, "one": 1, "stride": 288, "rest": [-1]},
    ),
    "sizes": (
        "s = Shape(x) n = Gather(s, zero) c = Gather(s, one) m = Mul(n, c) u = Unsqueeze(m, first) "
        "t = Concat<axis=0>(u, rest) y = Reshape(x, t)",
        {"zero": 0, "one": 1, "first": [0], "rest": [-1]},
    ),
}


@pytest.mark.parametrize("name", OPS)
def test_an_op_equals_onnx_runtimes_at_any_batch_size(tmp_path, name):
    path = write(tmp_path, OPS[name][0], **OPS[name][1])
    graph, x = qfx.capture(import_onnx(path), torch.randn(2, 4, 9, 8)), torch.randn(3, 4, 9, 8)
    torch.testing.assert_close(graph(x), run(path, x), rtol=1e-4, atol=1e-4)


def classifier(name):
    """One of each kind of block that torchvision's classifiers have, with few repeats."""
    models = torchvision.models
    if name == "mobilenet":
        return models.mobilenet_v3_small(width_mult=0.25)
    if name == "efficientnet":
        block = models.efficientnet.MBConvConfig(4, 3, 1, 8, 8, 2)
        return models.EfficientNet([block], 0.2)
    return {
        "resnet": lambda: models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1]),
        "shufflenet": lambda: models.ShuffleNetV2([2, 1, 1], [8, 16, 16, 16, 16]),
        "densenet": lambda: models.DenseNet(4, (2, 1), 8),
        "convnext": lambda: models.ConvNeXt([models.convnext.CNBlockConfig(8, 16, 2)], 0, 1.0),
        "squeezenet": models.squeezenet1_1,
    }[name]()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    ("name", "opset"),
    [
        ("resnet", None),
        ("shufflenet", 13),
        ("densenet", 13),
        ("squeezenet", 13),
        ("convnext", 13),
        ("convnext", 20),
        ("mobilenet", 14),
        ("efficientnet", 17),
    ],
)
def test_an_exported_classifier_equals_onnx_runtime_and_takes_any_batch(tmp_path, name, opset):
    x, path = torch.randn(3, 3, 64, 64), tmp_path / "model.onnx"
    model = with_statistics(classifier(name))
    torch.onnx.export(model, (x[:1],), path, dynamo=opset is None, opset_version=opset)
    expected = torch.cat([run(path, one[None]) for one in x])
    assert sqnr(expected, import_onnx(path)(x)) > 90


def test_a_file_is_quantized_like_its_model_and_nodes_are_excluded_by_name(tmp_path):
    model, x, path = residual(), torch.randn(4, 3, 12, 12), tmp_path / "model.onnx"
    torch.onnx.export(model, (x[:1],), path, dynamo=False, input_names=["input.1"])
    labelled = [(x, torch.arange(4))]
    ours = qfx.quantize(path, labelled, exclude="/stem/stem.0/Conv")
    assert sqnr(qfx.quantize(model, x, exclude="stem.0")(x), ours(input_1=x)) > 45
    assert sum(tensor.dtype == torch.int8 and tensor.ndim > 1 for tensor in ours.buffers()) == 2


@pytest.mark.parametrize(
    "body", ["m = ReduceMean(x, zero) y = Sub(x, m)", "p = GlobalAveragePool(x) y = Squeeze(p)"]
)
def test_a_batch_size_stays_fixed_where_the_file_depends_on_it(tmp_path, body):
    path, x = write(tmp_path, body, shape="1, 4, 9, 8", zero=[0]), torch.randn(2, 4, 9, 8)
    model = import_onnx(path)
    torch.testing.assert_close(model(x[:1]), run(path, x[:1]))
    with pytest.raises(qfx.Error, match=r"has shape \(1, 4, 9, 8\), not \(2, 4, 9, 8\)"):
        model(x)


def test_external_data_is_read_from_beside_the_file_and_missed_by_name(tmp_path):
    path, x = write(tmp_path, "y = Conv(x, w)", w=(8, 4, 3, 3)), torch.randn(2, 4, 9, 8)
    expected = run(path, x)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w.data")
    torch.testing.assert_close(import_onnx(path)(x), expected, rtol=1e-4, atol=1e-4)
    (tmp_path / "w.data").write_bytes((tmp_path / "w.data").read_bytes()[:100])
    with pytest.raises(qfx.Error, match=r"whole of 'w\.data'"):
        import_onnx(path)
    (tmp_path / "w.data").unlink()
    with pytest.raises(qfx.Error, match=r"whole of 'w\.data'"):
        import_onnx(path)


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("a = Det(x) y = Hardmax(a)", 19, r"Det \(at .*Hardmax \(at"),
        ("y = Clip(x)", 10, "opset 10"),
        ("y = QuantizeLinear(x, x)", 19, "already quantized"),
        ("y = Relu<slope=2>(x)", 19, "slope"),
        ("y, i = MaxPool<kernel_shape=[2, 2]>(x)", 19, "more than one output"),
        ("s = Cast<to=7>(x) y = Reshape(x, s)", 19, "computed from the data"),
        ("y = Add(x, z)", 19, "reads 'z'"),
    ],
)
def test_what_cannot_be_imported_is_named(tmp_path, body, opset, message):
    with pytest.raises(qfx.Error, match=message):
        import_onnx(write(tmp_path, body, opset))


def test_a_form_that_shows_only_in_a_run_is_not_blamed_on_the_data(tmp_path):
    path = write(tmp_path, "y = AveragePool<kernel_shape=[2, 2], dilations=[2, 2]>(x)")
    with pytest.raises(qfx.Error, match=r"^qfx cannot import 'AveragePool'.* with dilations"):
        qfx.quantize(path, torch.randn(2, 4, 9, 8))


def test_a_missing_truncated_or_huge_file_is_refused(tmp_path):
    with pytest.raises(qfx.Error, match="no file"):
        import_onnx(tmp_path / "model.onnx")
    path = write(tmp_path, "y = Conv(x, w)", w=(8, 4, 3, 3))
    model, data = onnx.load(path), path.read_bytes()
    for damaged in (b"", data[:500], b"not a model"):
        path.write_bytes(damaged)
        with pytest.raises(qfx.Error, match="not an ONNX model"):
            import_onnx(path)
    model.graph.initializer[0].dims[0] = 1 << 30
    onnx.save(model, path)
    with pytest.raises(qfx.Error, match="past the limit"):
        import_onnx(path)
    with path.open("wb") as file:
        file.truncate(onnx_file.MAX_FILE_BYTES + 1)
    with pytest.raises(qfx.Error, match="past the 2 GiB"):
        import_onnx(path)
