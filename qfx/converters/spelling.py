"""Refusing a misspelt op, which would otherwise pass for one that an engine lacks."""

from qfx.errors import Error
from qfx.ir.spelling import nearest, suggestion

_OPS = {
    "unary": "abs neg exp log sqrt erf sin cos tanh sigmoid relu floor ceil round not",
    "binary": "add sub mul div pow min max eq lt and or",
    "reduce": "sum mean min max",
    "activation": "gelu gelu_tanh silu hardswish hardsigmoid leaky_relu clip",
}


def check_op(builder: object, primitive: str, op: str) -> None:
    """Refuse an `op` that qfx's builders do not know. Another builder may have ops of its own."""
    known = _OPS[primitive].split()
    if op in known or not getattr(builder, primitive).__module__.startswith("qfx."):
        return
    if primitive == "activation":  # For a new activation, the converter has a formula.
        wrong = bool(nearest(op, known))
    else:  # The ONNX builders pass on any op that ONNX has.
        from onnx import defs

        wrong = not defs.has("Reduce" * (primitive == "reduce") + op[:1].upper() + op[1:])
    if wrong:
        raise Error(f"`{primitive}` has no op {op!r}. {suggestion(op, known)}")
