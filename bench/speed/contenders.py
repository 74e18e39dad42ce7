"""qfx and its peers, each with the settings that its documentation advises for this CPU.

`make(model, calibration, transformer, file)` quantizes, and returns a function that saves the
result. `start(model, file, example)` gives a callable for the example's shapes. Both import their
tool only when they are called, so that the time to a model includes that.
"""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bench.models import Samples, batches

Run = Callable[..., Any]
Made = tuple[Run, Callable[[], Any]]
CALIBRATION_BATCH = 4


def _saturates() -> bool:
    features = torch.cpu.get_capabilities()
    vnni = features.get("avx512_vnni") or features.get("avx_vnni")
    return features["architecture"] == "x86_64" and not vnni


def _first(samples: Samples) -> Samples:
    return tuple(x[:1].clone() for x in samples)


def make_qfx(
    effort: int,
    changes: dict[str, str],
    model: nn.Module,
    data: Samples,
    transformer: bool,
    file: Path,
) -> Made:
    import qfx

    target = dataclasses.replace(qfx.get_target("cpu"), **changes)
    graph = qfx.quantize(model, batches(data, CALIBRATION_BATCH), target=target, effort=effort)
    return qfx.lower(graph, strict=True), lambda: qfx.save(graph, file)


def start_qfx(engine: str, model: nn.Module, file: Path, example: Samples, **options: str) -> Run:
    import qfx

    return qfx.lower(qfx.load(file), engine=engine, strict=True, **options)


def start_float(engine: str, model: nn.Module, file: Path, example: Samples, **options: str) -> Run:
    import qfx

    return qfx.lower(qfx.capture(model, example), engine=engine, **options)


def make_nncf(model: nn.Module, data: Samples, transformer: bool, file: Path) -> Made:
    import nncf
    import openvino

    example = tuple(x[:2].clone() for x in data)
    shapes = [[-1, *x.shape[1:]] for x in example]
    converted = openvino.convert_model(model, example_input=example, input=shapes)
    fix = nncf.OverflowFix.ENABLE if _saturates() else nncf.OverflowFix.DISABLE
    quantized = nncf.quantize(
        converted,
        nncf.Dataset(batches(data, 1), lambda sample: [x.numpy() for x in sample]),
        subset_size=len(data[0]),
        model_type=nncf.ModelType.TRANSFORMER if transformer else None,
        advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=fix),
    )
    return _openvino(quantized), lambda: openvino.save_model(quantized, file, False)


def start_nncf(model: nn.Module, file: Path, example: Samples) -> Run:
    import openvino

    quantized = openvino.Core().read_model(file)
    quantized.reshape({i: list(x.shape) for i, x in enumerate(example)})
    return _openvino(quantized)


def _openvino(model: Any) -> Run:
    import openvino

    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = openvino.Core().compile_model(model, "CPU", config).create_infer_request()
    return lambda *xs: request.infer([x.numpy() for x in xs], share_inputs=True)[0]


def make_ort(static: bool, model: nn.Module, data: Samples, transformer: bool, file: Path) -> Made:
    from onnxruntime import quantization as q

    names, exported = [f"x{i}" for i in range(len(data))], file.with_suffix(".float.onnx")
    axes = {name: {0: "batch"} for name in names}
    example = tuple(x[:2] for x in data)
    # The older exporter is the quicker of PyTorch's two.
    torch.onnx.export(model, example, exported, input_names=names, dynamic_axes=axes, dynamo=False)
    q.quant_pre_process(exported, exported, skip_symbolic_shape=True)
    options = {"per_channel": True, "reduce_range": _saturates()}
    options["op_types_to_quantize"] = (
        ["MatMul", "Gemm", *["Conv"] * static] if transformer else None
    )
    if static:
        feeds = batches(tuple(x[: len(x) // 4 * 4] for x in data), CALIBRATION_BATCH)
        rest = ({n: x.numpy() for n, x in zip(names, xs, strict=True)} for xs in feeds)
        reader = type("Reader", (), {"get_next": lambda self: next(rest, None)})()
        q.quantize_static(exported, file, reader, activation_type=q.QuantType.QUInt8, **options)
    else:
        q.quantize_dynamic(exported, file, **options)
    return start_ort(model, file, _first(data)), exported.unlink


def start_ort(model: nn.Module, file: Path, example: Samples) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_free_dimension_override_by_name("batch", len(example[0]))
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    return lambda *xs: session.run(None, {f"x{i}": x.numpy() for i, x in enumerate(xs)})[0]


def make_fx(model: nn.Module, data: Samples, transformer: bool, file: Path) -> Made:
    from torch.ao.quantization import get_default_qconfig_mapping
    from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

    prepared = prepare_fx(model, get_default_qconfig_mapping("x86"), _first(data))
    for batch in batches(data, CALIBRATION_BATCH):
        prepared(*batch)
    quantized = convert_fx(prepared)
    return quantized, lambda: torch.jit.trace(quantized, _first(data)).save(file)


def start_fx(model: nn.Module, file: Path, example: Samples) -> Run:
    frozen = torch.jit.freeze(torch.jit.load(file).eval())
    return lambda x: frozen(x.contiguous(memory_format=torch.channels_last))


def make_inductor(model: nn.Module, data: Samples, transformer: bool, file: Path) -> Made:
    from torchao.quantization.pt2e import quantize_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    example = tuple(x[:2].clone() for x in data)
    free = torch.export.ShapesCollection()
    for x in example:
        free[x] = {0: torch.export.Dim.AUTO}
    graph = torch.export.export(model, example, dynamic_shapes=free).module(check_guards=False)
    config = x86.get_default_x86_inductor_quantization_config(reduce_range=_saturates())
    prepared = quantize_pt2e.prepare_pt2e(graph, x86.X86InductorQuantizer().set_global(config))
    for batch in batches(data, CALIBRATION_BATCH):
        prepared(*batch)
    quantized = quantize_pt2e.convert_pt2e(prepared)

    def package(size: int) -> None:
        program = torch.export.export(quantized, tuple(x[:size].clone() for x in data))
        path, options = _package(file, size), {"freezing": True}
        torch._inductor.aoti_compile_and_package(
            program, package_path=path, inductor_configs=options
        )

    package(1)
    return start_inductor(model, file, _first(data)), lambda: package(8)


def _package(file: Path, size: int) -> str:
    return str(file.with_stem(f"inductor{size}"))


def start_inductor(model: nn.Module, file: Path, example: Samples) -> Run:
    return torch._inductor.aoti_load_package(_package(file, len(example[0])))


def make_floor(model: nn.Module, data: Samples, transformer: bool, file: Path) -> Made:
    """One float pass over the calibration data, which no static quantizer can do without."""
    for batch in batches(data, CALIBRATION_BATCH):
        model(*batch)
    return model, file.touch


@dataclasses.dataclass(frozen=True)
class Contender:
    """`kind` is "float", "qfx", "static" or "dynamic". `file` may be another's, with no `make`."""

    kind: str
    start: Callable[[nn.Module, Path, Samples], Run]
    file: str = "none"
    make: Callable[[nn.Module, Samples, bool, Path], Made] | None = None
    transformers: bool | None = None


def _qfx(file: str, effort: int, only: bool | None = None, **changes: str) -> Contender:
    make = functools.partial(make_qfx, effort, changes)
    return Contender("qfx", functools.partial(start_qfx, "openvino"), file, make, only)


CONTENDERS = {
    "pytorch": Contender("float", lambda model, *_: model, "floor", make_floor),
    "openvino-float": Contender("float", functools.partial(start_float, "openvino")),
    "onnxruntime-float": Contender("float", functools.partial(start_float, "onnxruntime")),
    "nncf": Contender("static", start_nncf, "nncf.xml", make_nncf),
    "onnxruntime-static": Contender(
        "static", start_ort, "static.onnx", functools.partial(make_ort, True)
    ),
    "onnxruntime-dynamic": Contender(
        "dynamic", start_ort, "dynamic.onnx", functools.partial(make_ort, False), True
    ),
    "fx-x86": Contender("static", start_fx, "fx.pt", make_fx, False),
    "torchao-inductor": Contender("static", start_inductor, "inductor1.pt2", make_inductor),
    "qfx-effort0": _qfx("effort0.qfx", 0),
    "qfx": _qfx("effort1.qfx", 1),
    "qfx-effort2": _qfx("effort2.qfx", 2),
    "qfx-open": _qfx("open.qfx", 1, only=True, attention="open"),
    "qfx-scores": _qfx("scores.qfx", 1, only=True, attention="scores"),
    "qfx-float32": Contender(
        "qfx",
        functools.partial(start_qfx, "openvino", precision="float32"),
        "effort1.qfx",
        transformers=True,
    ),
    "qfx-onnxruntime": Contender("qfx", functools.partial(start_qfx, "onnxruntime"), "effort1.qfx"),
}
