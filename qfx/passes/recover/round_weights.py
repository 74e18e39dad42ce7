"""Error-compensated weight rounding: GPTQ's method, for convs too."""

import dataclasses
import functools
from collections.abc import Sequence

from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from qfx.ir.edit import operand, value_of
from qfx.ir.numbers.compressed import Compressed
from qfx.ir.roles import WEIGHTED, role_of
from qfx.passes import distributed
from qfx.passes.lockstep import Exact, in_lockstep, residual_of
from qfx.passes.recover.correct_bias import Means
from qfx.passes.recover.drift import Drift
from qfx.passes.recover.feedback import Feedback, rounds_in_pairs
from qfx.passes.recover.layers import Layer, layers
from qfx.passes.recover.round_experts import expert_layers, round_each
from qfx.passes.running import DataPass

_MOST_INPUTS, _FEW_INPUTS = 2**14, 2**10


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoundWeights(DataPass):
    """conv(x, w, b)  →  conv(x, w, b′), whose observer has `w` rounded so that results change least

    Weights are rounded one input at a time, the largest input first, and those not yet rounded
    move to make up for each error, as far as their inputs are correlated with its input. Before
    that, a "search" observer searches again, with each error weighed by what it will cost.
    A linear layer in 4 bits is first corrected for the errors of the layers before it.
    If the input is quantized too, the bias is then corrected, as by `CorrectBias`.

    It goes through the model once, and holds one layer's correlations at a time. A weight is
    rounded plainly if it is shared or computed, or has over 16,384 inputs, or 16 for each row seen.
    Each expert is a layer, on the tokens that chose it.

    Attributes:
        batches, inputs, distributed: The calibration data, as for `qfx.quantize`.
        samples: About how many samples it runs, if there is room for their activations.
        room: The bytes for those, or half the size of the model's weights if that is more.
        depth: If given, it takes only layers of up to 1,024 inputs that are at most this many
            layers deep. Their inputs, such as pixels, are the most correlated, and cost the least.
    """

    samples: int = 128
    room: int = 2**30
    depth: int | None = None

    needs = ("observed", "calibrated")

    def run(self, graph: GraphModule) -> bool:
        sharded, found = distributed.is_sharded(self.distributed), layers(graph)
        if self.depth is not None:
            found = _early(graph, found, self.depth)
        latest: dict[object, tuple[Feedback | None, Drift | None]] = {}

        def stop(layer: Layer, inputs: Sequence[Tensor], exact: Sequence[Exact] = ()) -> Tensor:
            inputs, exact = [x for x in inputs if x.numel()], [x for x in exact if x.input.numel()]
            if _is_compensated(layer):
                # Linear layers that read one tensor in turn share its correlations.
                alone = layer.weight.ndim > 2 or (_drifts(layer) and residual_of(layer.node))
                key = layer if alone else layer.input, rounds_in_pairs(layer), _drifts(layer)
                if key not in latest:
                    latest.clear()
                    drift = Drift(exact) if _drifts(layer) else None
                    latest[key] = Feedback.of(layer, inputs, sharded, drift), drift
                feedback, drift = latest[key]
                if feedback:
                    wanted = drift.corrected(layer.weight) if drift else layer.weight
                    layer.set_rounded(feedback.rounded(layer, wanted))
            weight = layer.quantized_weight()
            if layer.input_grid:
                means = Means(layer)
                for x in inputs:
                    means.see(x)
                means.correct(weight, sharded)
            return weight.to(layer.weight.dtype)

        def one_expert(layer: Layer, inputs: Sequence[Tensor]) -> Compressed | None:
            feedback = Feedback.of(layer, inputs, sharded)
            return feedback.rounded(layer, layer.weight) if feedback else None

        def experts(layer: Layer, calls: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
            round_each(layer, calls, one_expert)
            return layer.quantized_weight().to(layer.weight.dtype)

        wanted = [layer for layer in found if layer.input_grid or _is_compensated(layer)]
        stops = {layer.node: functools.partial(stop, layer) for layer in wanted}
        for layer in filter(_is_compensated, expert_layers(graph) if self.depth is None else ()):
            stops[layer.node] = functools.partial(experts, layer)
        compared = {x.node for x in wanted if _is_compensated(x) and _drifts(x)}
        batches = self._data(graph).first(self.samples, graph)
        in_lockstep(graph, batches, stops, compared, self.room)
        return bool(stops)


def _early(graph: GraphModule, found: Sequence[Layer], depth: int) -> list[Layer]:
    depths: dict[Node, int] = {}
    for node in graph.graph.nodes:
        before = max((depths[x] for x in node.all_input_nodes), default=0)
        depths[node] = before + (role_of(node) in WEIGHTED)
    small = (x for x in found if x.weight.shape[1:].numel() <= _FEW_INPUTS and _is_compensated(x))
    return [layer for layer in small if depths[layer.node] <= depth]


def _drifts(layer: Layer) -> bool:
    """In 8 bits, the errors of earlier layers are too small to be worth a second run.

    Rows that the data selects may be other ones in that run.
    """
    packed = layer.weight.ndim == 2 and layer.observer.spec.format.packed
    return packed and not (layer.input_grid or free_unbacked_symbols(value_of(layer.node)))


def _is_compensated(layer: Layer) -> bool:
    observed, spec = operand(layer.node, 1), layer.observer.spec
    by_result = (spec.axis or 0) % layer.weight.ndim == 0
    small = layer.groups * layer.weight.shape[1:].numel() ** 2 <= _MOST_INPUTS**2
    return small and by_result and len(observed.users) == 1 and layer.observer.calls_per_batch == 1
