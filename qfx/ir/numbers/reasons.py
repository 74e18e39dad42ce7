"""Why an op stays in float. Code branches on the cause, and users read the message."""

import dataclasses
import enum


class Cause(enum.StrEnum):
    """The values are a part of the file format."""

    EXCLUDED = "excluded"
    BUDGET = "budget"
    QUALITY = "quality"  # The check of the result had it repaired.
    TARGET = "target"  # The target does not quantize such an op, or not in that place.
    UNSUPPORTED = "unsupported"  # Quantizing it would be wrong, or qfx cannot.
    UNCALIBRATED = "uncalibrated"
    SMOOTHING = "smoothing"  # SmoothQuant added it.


@dataclasses.dataclass(frozen=True)
class Reason:
    """`message` follows "because". `pattern` is the one in `exclude` that matched the op."""

    cause: Cause
    message: str
    pattern: str | None = None

    def __str__(self) -> str:
        return self.message


SMOOTHING = Reason(Cause.SMOOTHING, "it evens out the channels of a layer's input")
