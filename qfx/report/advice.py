"""What a comparison means, and what to try next, in plain words."""

import math
from collections.abc import Iterable, Mapping, Sequence

from qfx.report.inspection import Inspection
from qfx.report.layers import LayerError
from qfx.report.measures import Score

_GOOD = 25.0  # In dB.
_FAR = 3  # Times the error that passes.
_FASTER = 1.05
_LITTLE_WORK = 2e7  # Multiply-adds that take about as long as a call's fixed costs.


def on_score(score: Score) -> str:
    if math.isinf(score.strain):
        return "The quantized model is broken: its outputs are not finite, or the float's are zero."
    if score.passes:
        return f"It keeps the float model's quality: {score}."
    if score.strain < _FAR:
        return f"It falls short: {score}. Check your own metric."
    return f"The error is too large to trust: {score}."


def on_parts(parts: Mapping[str, float]) -> str:
    """For outputs that cannot be compared value by value."""
    own = "Judge the results with `metric=`."
    if not parts:
        return f"The outputs' sizes or order depend on the data, so they are not judged. {own}"
    worst = min(parts, key=parts.__getitem__)
    return (
        "Where a model sorts or selects its results, they cannot be compared value by value. "
        f"{own} The least exact part, {worst!r}, has an SQNR of {parts[worst]:.1f} dB."
    )


def on_speed(report: Inspection, gain: float) -> str:
    """`gain` is the speed-up over the fastest float model."""
    if report.engine is None:
        return "It is not lowered, so PyTorch only simulates int8. `qfx.lower` makes it fast."
    if gain >= _FASTER:
        return f"It is {gain:.1f}× as fast as the fastest float model."
    executed = report.executed_int8_share
    if report.in_pytorch:
        cause = f"{len(report.in_pytorch)} ops run in PyTorch, between {report.partitions} parts"
    elif not report.int8_share and report.executed_compressed_share:
        cause = "compressed weights save time only where few rows go through a layer at once"
    elif (share := report.int8_share if executed is None else executed) < 0.8:
        cause = f"only {share:.0%} of its multiply-adds run in int8"
    elif report.multiply_adds < _LITTLE_WORK:
        cause = "the model is so small that fixed costs outweigh its multiply-adds"
    else:
        cause = "its time goes to moving and converting data, not to multiply-adds"
    return f"It is no faster than float ({gain:.2f}×), because {cause}."


def next_steps(
    report: Inspection, scores: Sequence[Score], sqnr: float, errors: Iterable[LayerError]
) -> list[str]:
    layers, steps = sorted(errors, key=lambda layer: layer.sensitivity), []
    if not all(x.passes for x in scores) if scores else sqnr < _GOOD:
        if any(name.endswith("weights") for name in report.shares):
            steps.append("Give it more real data, to which it fits each layer's weights.")
        else:
            steps.append("Quantize with effort=2, which fits each layer's weights to the data.")
        if worst := [layer.name for layer in layers[:3] if layer.sensitivity < _GOOD + 10]:
            steps.append(f"Keep the most sensitive layers in float: exclude={worst!r}.")
        steps.append(f"Let qfx choose such layers: budget=qfx.Budget(sqnr={_GOOD:.0f}).")
    if clipped := [layer.name for layer in layers if layer.clipped > 0.005]:
        steps.append(
            f"Calibrate on data more like this: over 0.5% of the input of {clipped[0]} is clipped."
        )
    if report.engine is None:
        steps.append("Call qfx.lower, and compare again, to measure real int8 kernels.")
    if report.in_pytorch:
        steps.append(f"Rewrite {report.in_pytorch[0].name}, or give its op a converter.")
    return steps or ["Nothing needs fixing. Check your own metric, and ship it."]
