"""The verbs. None of them changes its arguments."""

import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Literal, TypeVar, cast, overload

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.utils.data import Dataset

from qfx.bridges import folders, parts
from qfx.bridges.entry import AnyQuantizer, capture_of, resolve, with_interface, with_marks
from qfx.capturing import autocast, varying
from qfx.capturing import model as capturing
from qfx.capturing.dynamic_axes import DynamicShapes, named_axes
from qfx.capturing.foreign import adopt, with_annotations, with_origins
from qfx.capturing.plain import for_plain_calls
from qfx.capturing.program import as_model
from qfx.capturing.recording import calls_during
from qfx.capturing.reference import is_reference
from qfx.converters.table import dry_run
from qfx.data.batches import Batches, Data
from qfx.data.calls import Inputs, Parameters, to_call
from qfx.drivers import recipes
from qfx.drivers.budget import Budget, meet, split
from qfx.engines import Engine, Lowered, get_engine, get_exporter, with_rivals
from qfx.engines.deferred import Deferred
from qfx.engines.lowered import list_reasons, lowered
from qfx.engines.plan import specialize
from qfx.errors import Error
from qfx.formats import parts_file
from qfx.formats import qfx_file as saved
from qfx.formats.atomic import PathLike, check_writable, replacing
from qfx.formats.pt2 import read_pt2
from qfx.ir.module import Module, device_of
from qfx.ir.partial import Partial
from qfx.ir.state import State
from qfx.ir.weights import own, shared_copy
from qfx.passes.distributed import is_sharded, merged_ranges
from qfx.passes.pipeline import apply
from qfx.passes.quantize.annotate import Exclude, patterns_of
from qfx.passes.quantize.overrides import Overrides, resolved
from qfx.passes.rewrite import sequences
from qfx.targets import Target

Graph = TypeVar("Graph", bound=GraphModule)
Model = nn.Module | ExportedProgram | PathLike


@overload
def quantize(
    model: Model,
    calibration: Data | Callable[[], object],
    *,
    target: Target | str | AnyQuantizer = ...,
    effort: int = ...,
    exclude: Exclude = ...,
    overrides: Overrides | None = ...,
    budget: Budget | None = ...,
    inputs: Inputs | None = ...,
    dynamic_shapes: DynamicShapes | None = ...,
    fold_weights: bool = ...,
    distributed: bool | None = ...,
    passes: recipes.Edit | None = ...,
    partial: Literal[False] = ...,
) -> Module: ...
@overload
def quantize(
    model: Model,
    calibration: Data | Callable[[], object],
    *,
    target: Target | str | AnyQuantizer = ...,
    effort: int = ...,
    exclude: Exclude = ...,
    overrides: Overrides | None = ...,
    budget: Budget | None = ...,
    inputs: Inputs | None = ...,
    dynamic_shapes: DynamicShapes | None = ...,
    fold_weights: bool = ...,
    distributed: bool | None = ...,
    passes: recipes.Edit | None = ...,
    partial: bool,
) -> Module | Partial: ...
@autocast.only({})
def quantize(
    model: Model,
    calibration: Data | Callable[[], object],
    *,
    target: Target | str | AnyQuantizer = "cpu",
    effort: int = 1,
    exclude: Exclude = (),
    overrides: Overrides | None = None,
    budget: Budget | None = None,
    inputs: Inputs | None = None,
    dynamic_shapes: DynamicShapes | None = None,
    fold_weights: bool = True,
    distributed: bool | None = None,
    passes: recipes.Edit | None = None,
    partial: bool = False,
) -> Module | Partial:
    """Capture, calibrate and convert a model. The result is a Q/DQ graph that runs in PyTorch.

    Args:
        model: A module, an `ExportedProgram`, or the path of a float `.pt2` or `.onnx` file.
        calibration: A tensor, or any iterable of tensors, arrays, tuples of arguments or dicts of
            keywords. Items beyond the parameters of `forward` are labels, and are ignored. Or a
            function that runs the model, as through its pipeline.
        target: A `Target`, a preset's name, or a torchao `Quantizer`.
        effort: 0 only finds ranges, as `prepare` and `convert` do. 1 adds the accuracy recovery
            that is cheap, and 2 all there is. Both check the result, and repair the fewest layers
            if it falls short. "qnnpack" stays PyTorch's reference at any effort.
        exclude: Modules to keep in float, by name, glob or type.
        overrides: From such a pattern to the target whose specs those modules get, or to None for
            float. The later pattern wins.
        budget: How much accuracy may be lost. Layers go from 4 bits to 8, and then to float,
            until it is met.
        inputs: A function from one batch to the model's arguments.
        dynamic_shapes: Axes that take any size, as for `torch.export`. The batch axis does
            anyway, and so does each axis whose size varies in the calibration data.
        fold_weights: Whether weights are stored as integers, or stay in float behind a Q.
        distributed: Whether each process of `torch.distributed` has its own shard of the data.
            By default they do, if there are several. All then end with the same graph.
        passes: A function from the list of passes that would run to the list to run instead.
        partial: If the model cannot be captured whole, quantize the submodules that can be, and
            return a copy of the model that calls their graphs.
    """
    mixed = resolved(overrides)
    recipe = recipes.Recipe(resolve(target), effort, fold_weights, distributed, passes, mixed)
    patterns = patterns_of(exclude)
    model = _module(with_marks(model, recipe.target))
    runs = callable(calibration) and not isinstance(calibration, Iterable | Dataset)
    batches = Batches(calls_during(calibration, model) if runs else calibration, model, inputs)

    needs_one_graph = budget is not None or is_sharded(distributed)
    if partial and needs_one_graph:
        raise Error("`partial=True` takes no budget and no sharded data. Leave one out.")
    if partial or (not needs_one_graph and parts.is_multimodal(model, batches)):
        each = functools.partial(recipe.run, exclude=patterns)
        return parts.quantize(model, batches, dynamic_shapes, each)
    if is_sharded(distributed):
        if budget is not None:
            raise Error("A budget's search cannot be merged across processes. Run it in one.")
        # A process that started again on meeting a new shape would leave the others waiting.
        batches.look_ahead = True

    def run(graph: Module) -> Module:
        if budget is None:
            return recipe.run(graph, batches, patterns)
        for index, call in enumerate(batches):
            batches.check(index, call, graph.signature)
        data = budget.data
        ranging, judging = (
            split(batches) if data is None else (batches, Batches(data, model, inputs))
        )

        def keeping(names: Sequence[str], wider: Sequence[str]) -> Module:
            return recipe.unchecked(graph, ranging, [*patterns, *names], wider)

        return meet(budget, model, judging, keeping)

    graph = varying.with_capture(model, batches, dynamic_shapes, run, capture=capture_of(model))
    ranges, peaks = (
        merged_ranges(x, is_sharded(distributed)) for x in (batches.ranges, batches.peaks)
    )
    State(graph).notes = {**State(graph).notes, "input_ranges": ranges, "input_peaks": peaks}
    return graph


def capture(
    model: Model,
    example: object,
    *,
    inputs: Inputs | None = None,
    dynamic_shapes: DynamicShapes | None = None,
) -> Module:
    """A model, as in eval mode, as a graph of functional ATen ops with its own copy of the weights.

    Args:
        example: One batch: a tensor, a tuple of arguments or a dict of keywords.
    """
    model = _module(model)
    call = to_call(example, Parameters.of(model), inputs).map(lambda x: x.to(device_of(model)))
    axes = named_axes(model := with_origins(model), call, dynamic_shapes)
    return own(with_annotations(model, capture_of(model)(model, call, axes)))


@autocast.only({})
def prepare(
    graph: GraphModule,
    *,
    target: Target | str | AnyQuantizer = "cpu",
    exclude: Exclude = (),
    overrides: Overrides | None = None,
) -> Module:
    """A copy of a graph with observers. Call it on calibration data, then `convert` it."""
    steps = recipes.preparation(chosen := resolve(target), exclude, overrides)
    return apply(steps, adopt(with_marks(graph, chosen), "prepare"))


@autocast.only({})
def convert(prepared: Graph, *, fold_weights: bool = True) -> Graph:
    """A copy of a prepared and calibrated graph, with Q/DQ ops in place of its observers."""
    return apply(recipes.conversion(fold_weights), prepared)


@overload
def lower(
    graph: Partial,
    *,
    engine: Engine | str | None = ...,
    strict: bool = ...,
    check_nan: bool = ...,
    **options: object,
) -> Partial: ...
@overload
def lower(
    graph: GraphModule | ExportedProgram,
    *,
    engine: Engine | str | None = ...,
    strict: bool = ...,
    check_nan: bool = ...,
    **options: object,
) -> Lowered: ...
@autocast.only({})
def lower(
    graph: GraphModule | ExportedProgram | Partial,
    *,
    engine: Engine | str | None = None,
    strict: bool = False,
    check_nan: bool = False,
    **options: object,
) -> Lowered | Partial:
    """A module that runs a Q/DQ graph, or a float one, on an engine.

    Args:
        engine: An `Engine` or its name. By default, the engine of the graph's target.
        strict: Whether an op that must stay in PyTorch is an error, and not a warning.
        check_nan: Whether NaN in an input is an error. Otherwise it comes out as NaN.
        options: The engine's own, such as `threads`. On the CPU, `tune=True` times each program's
            forms in its first call, and also the other engine unless one is named.
    """

    def ready(part: object) -> tuple[Module, Engine]:
        ours = adopt(part, "lower")
        chosen = get_engine(engine or State(ours).engine, options, device_of(ours))
        # Another tool's graph writes to its integers when it loads a state dict.
        copy = shared_copy(ours) if ours is part else own(ours)
        return _for_engines(copy), chosen if engine or "provider" in options else with_rivals(
            chosen
        )

    if isinstance(graph, Partial):
        return graph.map(lambda part: lowered(*ready(part), strict, check_nan))
    if isinstance(graph, GraphModule) and is_reference(graph):
        get_engine(engine or State(graph).engine, options)  # A wrong option is an error at once.
        return Deferred(graph, ready, strict, check_nan)
    return lowered(*ready(graph), strict, check_nan)


@autocast.only({})
def export(
    graph: GraphModule | Lowered, path: PathLike, *, format: str | None = None, **options: object
) -> None:
    """Write a graph in an engine's own format or in PyTorch's, as the file's suffix chooses.

    Args:
        format: For a model of transformers, a folder in place of a file: "compressed-tensors",
            "openvino-genai" or "onnxruntime-genai". Each takes a `tokenizer`, and `verify`.
    """
    if format is not None:
        write = folders.writer(format, options)
        write(_for_engines(shared_copy(adopt(_graph_of(graph), "export"))), path)
        return
    exporter = get_exporter(Path(path), options)
    check_writable(path)
    plain = for_plain_calls(adopt(_graph_of(graph), "export"))
    graph = _for_engines(shared_copy(plain, floats=True)).cpu()
    shapes = None if exporter.dynamic else tuple(x.shape for x in graph.signature.inputs)
    graph = specialize(graph, shapes, torch.device("cpu"))
    if (builder := exporter.builder()) and (reasons := dry_run(graph, builder)[0]):
        raise Error(
            f"{path} cannot hold {list_reasons(reasons)}. Rewrite those ops, or use `qfx.lower`, "
            "which keeps them in PyTorch."
        )
    with replacing(path) as draft:
        exporter.write(graph, draft)


def save(graph: GraphModule | Lowered | Partial, path: PathLike) -> None:
    """Write a graph to a `.qfx` file, which `load` opens without the model's source.

    A model that was quantized in parts is written too, and `load` then needs the float model.
    """
    if isinstance(graph, Partial):
        graphs = {name: adopt(_graph_of(part), "save") for name, part in graph.parts.items()}
        parts_file.save(graph, graphs, path)
    else:
        saved.save(adopt(_graph_of(graph), "save"), path)


@overload
def load(path: PathLike, model: None = ...) -> Module: ...
@overload
def load(path: PathLike, model: nn.Module) -> Module | Partial: ...
@autocast.only({})
def load(path: PathLike, model: nn.Module | None = None) -> Module | Partial:
    """Open a `.qfx` file on the CPU, and map its large tensors. No code from the file is run.

    A folder with a compressed-tensors checkpoint opens too, as a graph with its weights packed.

    Args:
        model: The float model, if it was quantized in parts. The result is a copy of it, on its
            device, that calls the file's graphs.
    """
    if model is None and Path(path, "config.json").is_file():
        return folders.load(Path(path))
    loaded = parts_file.load(
        path, None if model is None else capturing.check_model(model), parts.rebuild
    )
    for graph in loaded.parts.values() if isinstance(loaded, Partial) else [loaded]:
        with_interface(cast("Module", graph))
    return loaded


def _module(model: Model) -> nn.Module:
    if isinstance(model, ExportedProgram):
        return as_model(model)
    if isinstance(model, str | Path) and Path(model).suffix.lower() == ".pt2":
        return as_model(read_pt2(Path(model), flat=False))
    if isinstance(model, str | Path) and Path(model).suffix.lower() == ".onnx":
        from qfx.formats.onnx_import import import_onnx  # Importing `onnx` takes most of a second.

        return import_onnx(model)
    return capturing.check_model(model)


def _graph_of(module: object) -> object:
    return module.graph if isinstance(module, Lowered) else module


def _for_engines(graph: Module) -> Module:
    if State(graph).observed:
        raise Error("This graph still has observers. Calibrate it, and call `qfx.convert` first.")
    return apply(sequences.for_engines(), graph, in_place=True)
