"""A quantized model against its float model: how close, how small and how fast."""

import dataclasses
import functools
import math
import statistics
import warnings
from collections.abc import Callable

import torch
from torch import nn

from qfx import errors
from qfx.capturing import autocast
from qfx.capturing.eval_mode import evaluating
from qfx.capturing.foreign import adopt
from qfx.capturing.model import capture
from qfx.data.batches import Batches, Data
from qfx.data.calls import Call, Inputs
from qfx.engines import Lowered
from qfx.formats.atomic import PathLike, check_writable, replacing
from qfx.passes import Pipeline
from qfx.passes.rewrite import sequences
from qfx.report import advice, html
from qfx.report.inspection import Inspection, inspect, megabytes, table, weight_bytes
from qfx.report.layers import LayerError, layer_errors
from qfx.report.noise import Noise, paired_outputs
from qfx.report.timing import interleaved

_LAYER_SAMPLES = 4


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `qfx.compare` found. Print it, `save` it as a web page, or show it in a notebook.

    Attributes:
        sqnr: Of all float outputs, in dB.
        top1_agreement: How often both models rank the same class first. None unless the first
            output is (sample, class).
        float_size: The bytes of the float model's weights.
        latency, float_latency: Seconds for the first batch, quantized and in PyTorch's float.
        engine_float_latency: The same for the float model on the quantized model's engine.
    """

    inspection: Inspection
    samples: int
    sqnr: float
    top1_agreement: float | None
    float_size: int
    batch_size: int
    latency: float
    float_latency: float
    engine_float_latency: float | None
    _layers: Callable[[], list[LayerError]] = dataclasses.field(repr=False, compare=False)

    @property
    def size(self) -> int:
        return self.inspection.size

    @functools.cached_property
    def layers(self) -> list[LayerError]:
        """Each quantized layer's error, measured when first read, on up to four samples."""
        return self._layers()

    def to_dict(self) -> dict[str, object]:
        names = [field.name for field in dataclasses.fields(self)[1:-1]]
        facts = {name: getattr(self, name) for name in names} | {"verdict": self._verdict()}
        return facts | self.inspection.to_dict()

    def rows(self) -> list[tuple[str, str]]:
        agreement = "" if self.top1_agreement is None else f"{self.top1_agreement:.1%}"
        floats = {"PyTorch": self.float_latency, self.inspection.engine: self.engine_float_latency}
        rows = [
            ("SQNR", f"{self.sqnr:.1f} dB on {self.samples} samples"),
            ("top-1 agreement", agreement),
            ("size", f"{megabytes(self.size)}, from {megabytes(self.float_size)} in float"),
            ("latency", f"{self.latency * 1e3:.2f} ms for a batch of {self.batch_size}"),
            *(
                ("", f"{time / self.latency:.2f}× as fast as float on {name} ({time * 1e3:.2f} ms)")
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
        steps = advice.next_steps(self.inspection, self.sqnr, self.layers)
        verdict = " ".join(self._verdict())
        return html.fragment(self.inspection, self.layers, self.rows(), verdict, steps)

    def _verdict(self) -> list[str]:
        gain = min(self.float_latency, self.engine_float_latency or math.inf) / self.latency
        return [advice.on_accuracy(self.sqnr), advice.on_speed(self.inspection, gain)]


@autocast.only({})
def compare(
    model: nn.Module, quantized: nn.Module, batches: Data, *, inputs: Inputs | None = None
) -> Comparison:
    """Run a float model and its Q/DQ graph, or better its lowered module, on the same data.

    Use data that the model was not calibrated on. `batches` and `inputs` are as for `quantize`.
    """
    inspection = inspect(quantized)
    noise, samples, agreed, ranked = Noise(), 0, 0, 0
    kept: list[Call] = []
    data = Batches(batches, model, inputs, purpose="comparison")
    for call, expected, actual in paired_outputs(model, quantized, data):
        noise.add(expected, actual)
        samples += call.size()
        scores = expected[0]
        if scores.is_floating_point() and scores.ndim == 2 and scores.shape[1] > 1:
            agreed += int((scores.argmax(1) == actual[0].argmax(1)).sum())
            ranked += len(scores)
        if sum(one.size() for one in kept) < _LAYER_SAMPLES:
            kept.append(call.map(torch.clone))
    with evaluating(model), evaluating(quantized):
        contenders = {"int8": quantized, "float": model, **_engine_float(model, quantized, kept[0])}
        timed = kept[0].map(torch.clone)
        times = interleaved({name: functools.partial(timed, m) for name, m in contenders.items()})
    latency = {name: statistics.median(medians) for name, medians in times.items()}
    graph = quantized.graph if isinstance(quantized, Lowered) else quantized
    return Comparison(
        inspection=inspection,
        samples=samples,
        sqnr=noise.sqnr,
        top1_agreement=agreed / ranked if ranked else None,
        float_size=weight_bytes(model),
        batch_size=timed.size(),
        latency=latency["int8"],
        float_latency=latency["float"],
        engine_float_latency=latency.get("engine"),
        _layers=lambda: _layer_errors(model, graph, kept),
    )


def _engine_float(model: nn.Module, quantized: nn.Module, call: Call) -> dict[str, nn.Module]:
    """The float model on the same engine, which is the fair baseline for int8."""
    if not isinstance(quantized, Lowered):
        return {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", errors.Warning)  # Lowering has said all that already.
        graph = Pipeline(sequences.for_engines()).in_place(capture(model, call, batch=False))
        return {"engine": Lowered(graph.graph_module, quantized.engine)}


@autocast.only({})
def _layer_errors(model: nn.Module, graph: nn.Module, calls: list[Call]) -> list[LayerError]:
    if not isinstance(graph, torch.fx.GraphModule):
        return []
    own = adopt(graph, "compare")
    few = Call.joined(calls).rows(slice(_LAYER_SAMPLES))
    return layer_errors(model, own, few if few.fits(own) else calls[0])
