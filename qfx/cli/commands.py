"""The commands. Each returns its facts, for `--json`, and the same as text."""

import dataclasses
import functools
import statistics
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import nn

import qfx
from qfx.capturing.model import evaluating
from qfx.cli.data import Data, batch_size, load_data
from qfx.cli.labels import read_labels
from qfx.cli.models import Source, declared_shape, load_model, preprocessing
from qfx.cli.onnx_file import OnnxFileModule
from qfx.data.batches import Batches, Call, blaming
from qfx.engines import get_engine, get_exporter
from qfx.errors import Error, warn
from qfx.formats.atomic import check_writable
from qfx.formats.onnx_import import OnnxModel
from qfx.ir.module import Module
from qfx.ir.state import State
from qfx.report.inspection import megabytes, table
from qfx.report.layers import Noise
from qfx.report.timing import interleaved

Result = tuple[dict[str, Any], str]


def quantize(options: Namespace) -> Result:
    start, output = time.perf_counter(), Path(options.output)
    is_qfx = output.suffix.lower() == ".qfx"
    check_writable(output)
    target = qfx.get_target(options.target)
    if not is_qfx:
        get_exporter(output, {})
    if output.resolve() in (Path(options.model).resolve(), Path(options.data).resolve()):
        raise Error(f"Writing {output} would replace an input. Name another file.")
    source = load_model(options.model, options.weights)
    data = load_data(source, options)
    budget = None if options.min_sqnr is None else qfx.Budget(sqnr=options.min_sqnr)
    graph = qfx.quantize(
        source.model,
        data,
        target=target,
        effort=options.effort,
        exclude=options.exclude,
        budget=budget,
    )
    if preprocess := data.preprocess or source.preprocess:
        notes = State(graph).notes
        State(graph).notes = {**notes, "preprocess": dataclasses.asdict(preprocess)}
    (qfx.save if is_qfx else qfx.export)(graph, output)
    report, size, seconds = qfx.inspect(graph), output.stat().st_size, time.perf_counter() - start
    facts = {
        "output": str(output),
        "file_size": size,
        "samples": len(data.chosen),
        "seconds": seconds,
    }
    rows = [
        ("wrote", f"{output} ({megabytes(size)})"),
        ("calibrated on", f"{len(data.chosen)} samples, in {seconds:.1f} s"),
        *(row for row in report.rows() if row[0] != "engine"),
    ]
    return facts | report.to_dict(), table(rows)


def evaluate(options: Namespace) -> Result:
    if options.report:
        check_writable(options.report)
    source, reference = _sources(options)
    if options.report and (reference is None or isinstance(source.model, OnnxFileModule)):
        raise Error(
            "--report compares a .qfx file with its float model. Name that with --reference."
        )
    stated = source.preprocess or (reference.preprocess if reference else None)
    data = load_data(dataclasses.replace(source, preprocess=stated), options)
    batches = Batches(data, source.model, purpose="evaluation")
    fast = _runnable(source.model, next(iter(batches)), options)
    models = {"": fast} | ({"reference_": reference.model} if reference else {})
    ranks: dict[str, list[torch.Tensor]] = {name: [] for name in models}
    noise, labels = Noise(), None
    for index, call in enumerate(batches):
        outputs = {name: _run(model, call, index) for name, model in models.items()}
        scores = outputs[""][0]
        if index == 0:
            labels = _labels(data, scores, options, needed=reference is None)
        for name, [first, *_] in outputs.items() if scores.ndim == 2 else ():
            ranks[name].append(first.topk(min(5, first.shape[1])).indices)
        if reference:
            if [x.shape for x in outputs[""]] != [x.shape for x in outputs["reference_"]]:
                raise Error("The reference's outputs have other shapes. Name the model's original.")
            noise.add(outputs["reference_"], outputs[""])
    best = {name: torch.cat(parts)[: len(data.chosen)] for name, parts in ranks.items() if parts}
    facts: dict[str, Any] = {"samples": len(data.chosen)}
    for name, top in best.items() if labels is not None else ():
        hits = top == torch.tensor(labels)[:, None]
        facts |= {f"{name}top{k}": float(hits[:, :k].any(1).double().mean()) for k in (1, 5)}
    if reference and best:
        facts["top1_agreement"] = float(
            (best[""][:, 0] == best["reference_"][:, 0]).double().mean()
        )
    rows = [(key.replace("_", " ").replace("top", "top-"), f"{x:.1%}") for key, x in facts.items()]
    rows[0] = ("samples", str(facts["samples"]))
    if reference:
        facts["sqnr"] = noise.sqnr
        rows.append(("SQNR", f"{noise.sqnr:.1f} dB"))
    if reference and options.report:
        qfx.compare(reference.model, fast, batches.first(64, fast)).save(options.report)
        rows.append(("wrote", options.report))
    return facts, table(rows)


def benchmark(options: Namespace) -> Result:
    source, reference = _sources(options)
    call = _example(source, batch_size(source, options.batch_size, 1)[0], options)
    models = {"latency": _runnable(source.model, call, options)}
    if reference:
        models["reference_engine_latency"] = _runnable(
            reference.model, call, options, models["latency"]
        )
        models["reference_latency"] = reference.model.eval()
    for model in models.values():
        _run(model, call, 0)
    times = interleaved(
        {k: functools.partial(call, m) for k, m in models.items()}, rounds=5, seconds=0.4
    )
    facts: dict[str, Any] = {key: statistics.median(medians) for key, medians in times.items()}
    engine: Any = models["latency"].engine
    titles = [engine.name, f"float, {engine.name}", "float, PyTorch"]
    rows = [
        (title, f"{facts[key] * 1e3:.2f} ms (rounds from {min(t) * 1e3:.2f} to {max(t) * 1e3:.2f})")
        for title, (key, t) in zip(titles, times.items(), strict=False)
    ]
    facts |= {
        "engine": engine.name,
        "batch_size": call.size(),
        "throughput": call.size() / facts["latency"],
    }
    rows.append(
        ("throughput", f"{facts['throughput']:.1f} samples a second, in batches of {call.size()}")
    )
    return facts, table(rows)


def inspect(options: Namespace) -> Result:
    source = load_model(options.model, options.weights)
    graph = source.model
    if not isinstance(graph, Module):
        graph = qfx.capture(graph, _example(source, batch_size(source, None, 1)[0], options))
    # A graph for a GPU engine can be inspected where that engine is not.
    on_cpu = State(graph).engine in ("openvino", "onnxruntime")
    report = qfx.inspect(
        qfx.lower(graph, **_engine(options)) if options.engine or on_cpu else graph
    )
    return report.to_dict(), str(report)


def _engine(options: Namespace) -> dict[str, Any]:
    if options.provider_option and not options.provider:
        raise Error("--provider-option needs --provider.")
    given = {
        "engine": options.engine or (options.provider and "onnxruntime"),
        "threads": options.threads,
        "provider": options.provider,
        "provider_options": dict(options.provider_option),
    }
    return {key: value for key, value in given.items() if value}


def _sources(options: Namespace) -> tuple[Source, Source | None]:
    """The model and its reference. An ONNX file goes to ONNX Runtime as it is."""
    chosen = _engine(options)
    if name := chosen.pop("engine", None):
        get_engine(name, chosen)  # A missing engine or provider is an error before any long work.
    if options.threads:
        torch.set_num_threads(options.threads)
    if options.model.lower().endswith(".onnx") and name in (None, "onnxruntime"):
        source = Source(OnnxFileModule(Path(options.model), get_engine("onnxruntime", chosen)))
    else:
        source = load_model(options.model, None if options.reference else options.weights)
    return source, load_model(options.reference, options.weights) if options.reference else None


def _runnable(model: Any, call: Call, options: Namespace, like: Any = None) -> nn.Module:
    if isinstance(model, OnnxFileModule):
        return model
    graph = model if isinstance(model, Module) else qfx.capture(model, call)
    return qfx.lower(graph, **({"engine": like.engine} if like else _engine(options)))


def _run(model: nn.Module, call: Call, index: int) -> list[torch.Tensor]:
    with blaming(f"Batch {index}"), evaluating(model):
        return call.outputs(model)


def _labels(data: Data, scores: torch.Tensor, options: Namespace, needed: bool) -> list[int] | None:
    try:
        if scores.ndim != 2:
            raise Error("The model's first output is not (sample, class), so it has no top-1.")
        if data.files:
            files = [data.files[i] for i in data.chosen]
            return read_labels(files, Path(options.data), options.labels, scores.shape[1])
        if data.labels is None or options.labels:
            raise Error("Labels for arrays go in the .npz file, as integers under 'labels'.")
        if not 0 <= min(data.labels) <= max(data.labels) < scores.shape[1]:
            raise Error(f"The labels must be from 0 to {scores.shape[1] - 1}. Check the file.")
        return [data.labels[i] for i in data.chosen]
    except Error as error:
        if needed or options.labels:
            raise Error(f"{error} Or measure agreement with a float model: --reference.") from error
        warn(f"Only agreement is measured. {error}")
        return None


def _example(source: Source, size: int, options: Namespace) -> Call:
    """Made-up inputs of the model's shapes, for timing."""
    model: Any = source.model
    declared: list[tuple[Any, torch.dtype]]
    if isinstance(model, Module):
        declared = [(x.shape, x.dtype) for x in model.signature.inputs]
    elif isinstance(model, OnnxModel | OnnxFileModule):
        declared = [(x.shape, x.dtype) for x in model.inputs.values()]
    else:
        declared = [((size, *preprocessing(source, options)[0].size), torch.float32)]
    first, tensors = declared_shape(model) or (None,), []
    for shape, dtype in declared:
        sizes = [n or options.image_size or 224 for n in shape]
        sizes[:1] = (
            [size] if shape and first[0] is None and shape[0] == declared[0][0][0] else sizes[:1]
        )
        tensors.append((torch.randn if dtype.is_floating_point else torch.ones)(sizes, dtype=dtype))
    if not isinstance(model, Module):
        return Call(tuple(tensors), {})
    remaining = iter(tensors)
    given = {name: tree.build(remaining) for name, tree in model.signature.arguments.items()}
    names = model.signature.positional
    count = next((i for i, name in enumerate(names) if name not in given), len(names))
    return Call(tuple(given.pop(name) for name in names[:count]), given)
