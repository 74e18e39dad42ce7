"""Noticing inputs that are unlike the calibration data."""

from collections.abc import Iterable

from torch import Tensor
from torch.fx import GraphModule

from qfx.ir.state import State

_WIDER, _NARROWER = 8, 32
"""How many times calibration's span an input may reach past it, and by how much it may shrink."""


def unlike_calibration(graph: GraphModule, inputs: Iterable[tuple[str, object]]) -> dict[str, str]:
    """For each such input, a message with both ranges. A constant one is taken for a warm-up."""
    state, found = State(graph), {}
    for name, x in inputs if state.target and state.target.calibrated else ():
        if not (isinstance(x, Tensor) and x.is_floating_point() and x.numel() > 1):
            continue
        least, most = state.input_ranges.get(name, (0, 0))
        low, high = (float(end) for end in x.detach().float().nan_to_num(0, 0, 0).aminmax())
        beyond, size = max(least - low, high - most), max(-least, most)
        wider = beyond > _WIDER * max(most - least, size)
        quietest = state.input_peaks.get(name, (size,))[0]
        narrower = x.numel() >= 256 and max(-low, high) * _NARROWER < quietest
        if least < most and low < high and (wider or narrower):
            found[name] = (
                f"The input {name} runs from {low:.3g} to {high:.3g}, but in calibration from "
                f"{least:.3g} to {most:.3g}, so the results may be far off. Preprocess it as the "
                "calibration data was, or calibrate on data like it."
            )
    return found
