"""The commands. Each returns its facts, for `--json`, and the same as text."""

import dataclasses
import functools
import statistics
import time
from argparse import Namespace
from pathlib import Path

import torch
from torch import nn

import qfx
from qfx.bridges import folders
from qfx.capturing.eval_mode import evaluating
from qfx.cli import text
from qfx.cli.data import Data, example, load_data
from qfx.cli.labels import read_labels
from qfx.cli.models import Source, load_model
from qfx.cli.onnx_file import OnnxFileModule
from qfx.data.batches import Batches, blaming
from qfx.data.calls import Call
from qfx.engines import Engine, Lowered, get_engine, get_exporter
from qfx.engines.timing import interleaved
from qfx.errors import Error, warn
from qfx.formats.atomic import check_folder, check_writable
from qfx.ir.calls.tree import tensors_in
from qfx.ir.module import Module
from qfx.ir.numbers.target import CPU_ENGINES
from qfx.ir.state import State
from qfx.ir.types import Anything
from qfx.report import advice
from qfx.report.agreement import Agreement
from qfx.report.inspection import megabytes, table
from qfx.report.noise import paired_results

Result = tuple[dict[str, object], str]
Measures = tuple[dict[str, object], list[tuple[str, str]]]


def quantize(options: Namespace) -> Result:
    start, output = time.perf_counter(), Path(options.output)
    is_qfx, format = output.suffix.lower() == ".qfx", options.format
    (check_folder if format else check_writable)(output)
    target = qfx.get_target(options.target)
    if format or options.kv_cache:
        _check_format(format, options.kv_cache)
    elif not is_qfx:
        get_exporter(output, {})
    if output.resolve() in (Path(options.model).resolve(), Path(options.data).resolve()):
        raise Error(f"Writing {output} would replace an input. Name another file.")
    source = load_model(options.model, options.weights, options.dtype)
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
    if format:
        more = {"kv_cache": data} if options.kv_cache else {}
        qfx.export(
            graph, output, format=format, tokenizer=text.tokenizer_for(source, options), **more
        )
    else:
        (qfx.save if is_qfx else qfx.export)(graph, output)
    size = sum(x.stat().st_size for x in (output.iterdir() if format else [output]))
    report, seconds = qfx.inspect(graph), time.perf_counter() - start
    samples = len(data.chosen)
    facts = {"output": str(output), "file_size": size, "samples": samples, "seconds": seconds}
    rows = [
        ("wrote", f"{output} ({megabytes(size)})"),
        ("calibrated on", f"{samples} samples, in {seconds:.1f} s"),
        *(row for row in report.rows() if row[0] != "engine"),
    ]
    return facts | report.to_dict(), table(rows)


def _check_format(format: str | None, kv_cache: bool) -> None:
    if kv_cache and format != folders.CHECKPOINT:
        raise Error(f"--kv-cache needs --format {folders.CHECKPOINT}.")
    folders.writer(str(format), {})


def evaluate(options: Namespace) -> Result:
    if options.report:
        check_writable(options.report)
    source, reference = _sources(options)
    if options.report and (reference is None or isinstance(source.model, OnnxFileModule)):
        raise Error(
            "--report compares a .qfx file with its float model. Name that with --reference."
        )
    stated = source.preprocess or (reference.preprocess if reference else None)
    tokenizer = source.tokenizer or (reference.tokenizer if reference else None)
    data = load_data(Source(source.model, stated, tokenizer), options)
    batches = Batches(data, source.model, purpose="evaluation")
    fast = _runnable(source.model, next(iter(batches)), options)
    measure = _predictions if text.is_decoder(source.model) else _classes
    facts, rows = measure(fast, reference, batches, data, options)
    if reference and options.report:
        qfx.compare(reference.model, fast, batches.first(64, fast)).save(options.report)
        rows.append(("wrote", options.report))
    return facts, table(rows)


def _predictions(
    fast: nn.Module, reference: Source | None, batches: Batches, data: Data, _: Namespace
) -> Measures:
    scores = text.next_token_scores(fast, reference.model if reference else None, batches)
    forms = {"tokens": "", "kl_divergence": ".4f", "top1_agreement": ".1%"}
    titles = {"kl_divergence": "KL divergence", "top1_agreement": "top-1 agreement"}
    rows = [
        (titles.get(key, key.replace("_", " ")), format(x, forms.get(key, ".2f")))
        for key, x in scores.items()
    ]
    return {"samples": len(data.chosen), **scores}, [("samples", str(len(data.chosen))), *rows]


def _classes(
    fast: nn.Module, reference: Source | None, batches: Batches, data: Data, options: Namespace
) -> Measures:
    agreement, labels = Agreement.of(reference.model if reference else fast, fast), None
    own, theirs = list[torch.Tensor](), list[torch.Tensor]()  # Each sample's five best classes.
    results = paired_results(reference.model if reference else None, fast, batches)
    for index, (call, *pair) in enumerate(results):
        expected, actual = map(tensors_in, pair)
        if index == 0:
            labels = _labels(data, actual[0], options, needed=reference is None)
        if reference:
            agreement.add(call, *pair)
        for ranks, scores in ((own, actual), (theirs, expected)):
            if scores and scores[0].ndim == 2:
                ranks.append(scores[0].topk(min(5, scores[0].shape[1])).indices)
    count, shares = len(data.chosen), dict[str, float]()
    for prefix, ranks in (("", own), ("reference_", theirs)):
        if ranks and labels is not None:
            hits = torch.cat(ranks)[:count] == torch.tensor(labels)[:, None]
            shares |= {f"{prefix}top{k}": float(hits[:, :k].any(1).double().mean()) for k in (1, 5)}
    if theirs:
        same = torch.cat(own)[:count, 0] == torch.cat(theirs)[:count, 0]
        shares["top1_agreement"] = float(same.double().mean())
    facts: dict[str, object] = {"samples": count, **shares}
    rows = [(key.replace("_", " ").replace("top", "top-"), f"{x:.1%}") for key, x in shares.items()]
    rows.insert(0, ("samples", str(count)))
    if reference and agreement.sqnr is not None:
        facts["sqnr"] = agreement.sqnr
        rows.append(("SQNR", f"{agreement.sqnr:.1f} dB"))
    if worst := agreement.worst:
        facts["scores"] = list(map(dataclasses.asdict, agreement.scores))
        rows.append(("quality", advice.on_score(worst)))
    return facts, rows


def benchmark(options: Namespace) -> Result:
    source, reference = _sources(options)
    call = example(source, options, options.batch_size)
    fast = _runnable(source.model, call, options)
    models: dict[str, nn.Module] = {"latency": fast}
    if reference:
        models["reference_engine_latency"] = _runnable(reference.model, call, options, fast.engine)
        models["reference_latency"] = reference.model.eval()
    for model in models.values():
        with blaming("Batch 0"), evaluating(model):
            call.outputs(model)
    contenders = {key: functools.partial(call, model) for key, model in models.items()}
    times = interleaved(contenders, rounds=5, seconds=0.4)
    latency = {key: statistics.median(medians) for key, medians in times.items()}
    engine, size = fast.engine.name, call.size()
    titles, throughput = [engine, f"float, {engine}", "float, PyTorch"], size / latency["latency"]
    rows = [
        (title, f"{latency[k] * 1e3:.2f} ms (rounds from {min(t) * 1e3:.2f} to {max(t) * 1e3:.2f})")
        for title, (k, t) in zip(titles, times.items(), strict=False)
    ]
    rows.append(("throughput", f"{throughput:.1f} samples a second, in batches of {size}"))
    return {**latency, "engine": engine, "batch_size": size, "throughput": throughput}, table(rows)


def inspect(options: Namespace) -> Result:
    source = load_model(options.model, options.weights, options.dtype)
    model = source.model
    graph = model if isinstance(model, Module) else qfx.capture(model, example(source, options))
    # A graph for a GPU engine can be inspected where that engine is not.
    on_cpu = State(graph).engine in CPU_ENGINES
    lower = options.engine or on_cpu
    report = qfx.inspect(qfx.lower(graph, **_engine(options)) if lower else graph)
    return report.to_dict(), str(report)


def _engine(options: Namespace) -> dict[str, Anything]:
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
        source = load_model(
            options.model, None if options.reference else options.weights, options.dtype
        )
    name = options.reference
    return source, load_model(name, options.weights, options.dtype) if name else None


def _runnable(
    model: nn.Module, call: Call, options: Namespace, engine: Engine | None = None
) -> Lowered | OnnxFileModule:
    if isinstance(model, OnnxFileModule):
        return model
    graph = model if isinstance(model, Module) else qfx.capture(model, call)
    return qfx.lower(graph, **({"engine": engine} if engine else _engine(options)))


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
