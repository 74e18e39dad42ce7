"""A quantized model against its float model: how close, how small and how fast."""

import contextlib
import dataclasses
import functools
import math
import statistics
from collections.abc import Callable
from typing import SupportsFloat

import torch
from torch import nn
from torch.export import ExportedProgram

from qfx.capturing import autocast
from qfx.capturing.eval_mode import evaluating
from qfx.capturing.foreign import adopt
from qfx.capturing.model import capture
from qfx.capturing.program import as_model
from qfx.data.batches import Batches, Data
from qfx.data.calls import Call, Inputs, Parameters
from qfx.engines import Engine, Lowered, get_engine
from qfx.engines.deferred import Deferred
from qfx.engines.timing import interleaved
from qfx.errors import muted
from qfx.formats.atomic import PathLike, check_writable, replacing
from qfx.ir.analysis.ranges import unlike_calibration
from qfx.ir.module import Module
from qfx.ir.partial import Partial
from qfx.ir.types import Anything
from qfx.passes.pipeline import apply
from qfx.passes.rewrite import sequences
from qfx.report import advice, html
from qfx.report.agreement import Agreement, part_noise, samples_in, score, scores_a_model
from qfx.report.inspection import Inspection, inspect, megabytes, table, weight_bytes
from qfx.report.layers import LayerError, layer_errors
from qfx.report.measures import Score
from qfx.report.noise import paired_results

Metric = Callable[[Anything, Anything], SupportsFloat] | Callable[[nn.Module], SupportsFloat]

_LAYER_SAMPLES, _SHOWN_PARTS = 4, 6


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `qfx.compare` found. Print it, `save` it as a web page, or show it in a notebook.

    Attributes:
        sqnr: Of all float outputs but the `differing` ones, in dB. None if that leaves none.
        top1_agreement: How often both models rank the same class or token first, if the first
            output has those.
        float_size: The bytes of the float model's weights.
        latency, float_latency: Seconds for the first batch, quantized and in PyTorch's float.
        engine_float_latency: The same for the float model on the quantized model's engine.
        engine_float: What that ran in: "float", or on the triton engine "compiled float16".
        cosine: The mean cosine similarity of each sample's first such output.
        metric: The user's metric: of the quantized model, or its mean over the two models' results.
        float_metric: The float model's, for a metric that takes one model.
        differing: The outputs whose shapes differ, as a detector's do, each with how many rows the
            float and the quantized model gave.
        parts: For a model in parts, each part's SQNR on the inputs that the float model gives it.
        scores: Each output by its own measure: KL divergence, cosine or SQNR.
        unlike: A message for each input whose range is unlike that in calibration.
    """

    inspection: Inspection
    samples: int
    sqnr: float | None
    top1_agreement: float | None
    float_size: int
    batch_size: int
    latency: float
    float_latency: float
    engine_float_latency: float | None
    _layers: Callable[[], list[LayerError]] = dataclasses.field(repr=False, compare=False)
    cosine: float | None = None
    metric: float | None = None
    float_metric: float | None = None
    differing: dict[str, tuple[int, int]] = dataclasses.field(default_factory=dict, hash=False)
    parts: dict[str, float] = dataclasses.field(default_factory=dict, hash=False)
    engine_float: str = "float"
    scores: tuple[Score, ...] = ()
    unlike: tuple[str, ...] = ()

    @property
    def kl_divergence(self) -> float | None:
        """Of the first output that is logits, in nats."""
        return next((x.value for x in self.scores if x.measure == "KL divergence"), None)

    @property
    def size(self) -> int:
        return self.inspection.size

    @functools.cached_property
    def layers(self) -> list[LayerError]:
        """Each quantized layer's error, measured when first read, on up to four samples."""
        return self._layers()

    def to_dict(self) -> dict[str, object]:
        names = [field.name for field in dataclasses.fields(self)[1:] if field.repr]
        facts = {name: getattr(self, name) for name in names} | {"verdict": self._verdict()}
        facts |= {"scores": list(map(dataclasses.asdict, self.scores)), "unlike": list(self.unlike)}
        return facts | self.inspection.to_dict()

    def rows(self) -> list[tuple[str, str]]:
        agreement = "" if self.top1_agreement is None else f"{self.top1_agreement:.1%}"
        floats = {
            "float on PyTorch": self.float_latency,
            f"{self.engine_float} on {self.inspection.engine}": self.engine_float_latency,
        }
        baseline = "" if self.float_metric is None else f", from {self.float_metric:.4g} in float"
        sqnr = "none" if self.sqnr is None else f"{self.sqnr:.1f} dB"
        parts = sorted(self.parts.items(), key=lambda part: part[1])[:_SHOWN_PARTS]
        rows = [
            ("your metric", "" if self.metric is None else f"{self.metric:.4g}{baseline}"),
            ("KL divergence", "" if self.kl_divergence is None else f"{self.kl_divergence:.4f}"),
            ("SQNR", f"{sqnr} on {self.samples} samples"),
            ("cosine", "" if self.cosine is None else f"{self.cosine:.5f}"),
            ("top-1 agreement", agreement),
            *(
                ("other shapes" * (i == 0), f"{name}: {ours} rows, from {theirs} in float")
                for i, (name, (theirs, ours)) in enumerate(self.differing.items())
            ),
            *(("worst parts" * (i == 0), f"{p}: {db:.1f} dB") for i, (p, db) in enumerate(parts)),
            ("size", f"{megabytes(self.size)}, from {megabytes(self.float_size)} in float"),
            ("latency", f"{self.latency * 1e3:.2f} ms for a batch of {self.batch_size}"),
            *(
                ("", f"{time / self.latency:.2f}× as fast as {name} ({time * 1e3:.2f} ms)")
                for name, time in floats.items()
                if time
            ),
        ]
        return [row for row in rows if row[1]]

    def __str__(self) -> str:
        rows = [row for row in self.inspection.rows() if row[0] != "weights"]
        return f"{table([*self.rows(), *rows])}\n\n" + "\n".join(self._verdict())

    def save(self, path: PathLike) -> None:
        """Write one self-contained HTML page."""
        check_writable(path)
        page = html.page(self._repr_html_())
        with replacing(path) as draft:
            draft.write_text(page, encoding="utf-8")

    def _repr_html_(self) -> str:
        sqnr = min(self.parts.values(), default=math.inf) if self.sqnr is None else self.sqnr
        steps = advice.next_steps(self.inspection, self.scores, sqnr, self.layers)
        verdict = " ".join(self._verdict())
        return html.fragment(self.inspection, self.layers, self.rows(), verdict, steps)

    def _verdict(self) -> list[str]:
        gain = min(self.float_latency, self.engine_float_latency or math.inf) / self.latency
        worst = max(self.scores, key=lambda score: score.strain, default=None)
        accuracy = [advice.on_score(worst)] if worst else []
        if not worst or (self.parts and not worst.passes):
            accuracy.append(advice.on_parts(self.parts))
        return [*self.unlike, *accuracy, advice.on_speed(self.inspection, gain)]


@autocast.only({})
def compare(
    model: nn.Module | ExportedProgram,
    quantized: nn.Module,
    batches: Data,
    *,
    inputs: Inputs | None = None,
    metric: Metric | None = None,
) -> Comparison:
    """Run a float model and its Q/DQ graph, or better its lowered module, on the same data.

    Use data that the model was not calibrated on. `batches` and `inputs` are as for `quantize`.

    Args:
        metric: Your own measure. `metric(float_result, quantized_result)` is averaged over the
            batches. `metric(model)`, as a `Budget` takes it, is called on each of the two models.
    """
    model = as_model(model) if isinstance(model, ExportedProgram) else model
    data = Batches(batches, model, inputs, purpose="comparison")
    if isinstance(quantized, Deferred):
        next(iter(data)).outputs(quantized)
    inspection = inspect(quantized)
    graph = quantized.graph if isinstance(quantized, Lowered) else quantized
    of_models = metric is not None and scores_a_model(metric)
    agreement, sizes, total = Agreement.of(model, quantized), list[int](), 0.0
    kept, unlike = list[Call](), dict[str, str]()
    with (
        part_noise(model, quantized.parts if isinstance(quantized, Partial) else {}) as parts,
        contextlib.closing(paired_results(model, quantized, data)) as results,
    ):
        for call, expected, actual in results:
            sizes.append(samples_in(call, expected))
            agreement.add(call, expected, actual)
            if isinstance(graph, Module):
                unlike = unlike_calibration(graph, call.named(Parameters.of(model))) | unlike
            if metric is not None and not of_models:
                total += score(metric, expected, actual) * sizes[-1]
            if sum(one.size() for one in kept) < _LAYER_SAMPLES:
                kept.append(call.map(torch.clone))
    own, baseline = None if metric is None else total / max(sum(sizes), 1), None
    with evaluating(model), evaluating(quantized):
        if metric is not None and of_models:
            own, baseline = score(metric, quantized), score(metric, model)
        timed = kept[0].map(torch.clone)
        calls: dict[str, Callable[[], object]] = {
            "int8": functools.partial(timed, quantized),
            "float": functools.partial(timed, model),
        }
        kind = "float"
        if isinstance(quantized, Lowered):
            kind, calls["engine"] = _engine_float(model, quantized.engine, timed)
        times = interleaved(calls)
    latency = {name: statistics.median(medians) for name, medians in times.items()}
    return Comparison(
        inspection=inspection,
        samples=sum(sizes),
        sqnr=agreement.sqnr,
        top1_agreement=agreement.top1,
        float_size=weight_bytes(model),
        batch_size=sizes[0],
        latency=latency["int8"],
        float_latency=latency["float"],
        engine_float_latency=latency.get("engine"),
        _layers=lambda: _layer_errors(model, graph, kept),
        cosine=agreement.cosine,
        metric=own,
        float_metric=baseline,
        differing=agreement.differing,
        parts={path: noise.sqnr for path, noise in parts.items()},
        engine_float=kind,
        scores=tuple(agreement.scores),
        unlike=tuple(unlike.values()),
    )


@muted()  # Lowering has said all that already.
def _engine_float(model: nn.Module, engine: Engine, call: Call) -> tuple[str, Callable[[], object]]:
    """The float model on the same engine, which is the fair baseline, and what it is called."""
    graph = apply(sequences.for_engines(), capture(model, call, batch=False), in_place=True)
    if not engine.traits.races_float16:
        return "float", functools.partial(call, Lowered(graph, engine))
    narrow = {torch.float32: torch.float16}
    dtype = next((x.dtype for x in graph.parameters()), torch.float32)
    if dtype in narrow:
        graph, call = graph.half(), call.map(lambda x: x.to(narrow.get(x.dtype, x.dtype)))
    for weight in (x for x in graph.parameters() if x.ndim == 4):
        weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    fast = Lowered(graph, get_engine(engine, {"verify": False}))
    kind = str(narrow.get(dtype, dtype)).removeprefix("torch.")
    return f"compiled {kind}", functools.partial(call, fast)


@autocast.only({})
def _layer_errors(model: nn.Module, graph: nn.Module, calls: list[Call]) -> list[LayerError]:
    if not isinstance(graph, torch.fx.GraphModule):
        return []
    own = adopt(graph, "compare")
    few = Call.joined(calls).rows(slice(_LAYER_SAMPLES))
    return layer_errors(model, own, few if few.fits(own) else calls[0])
