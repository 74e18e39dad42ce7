"""Refusing a misspelt primitive, which would otherwise pass for one that an engine lacks."""

import inspect
from types import CodeType

from qfx.errors import Error
from qfx.ir.spelling import nearest, suggestion

_OPS = {
    "unary": "abs neg exp log sqrt erf sin cos tanh sigmoid relu floor ceil round not",
    "binary": "add sub mul div pow min max eq lt and or",
    "reduce": "sum mean min max",
    "activation": "gelu gelu_tanh silu hardswish hardsigmoid leaky_relu clip",
}


def check_methods(cls: type, base: type) -> None:
    """Refuse a public method that nothing calls, and whose name is near a missing primitive's."""
    methods = [f for owner in cls.__mro__ for f in vars(owner).values() if inspect.isfunction(f)]
    known = set(vars(base)).union(*(_names_in(f.__code__) for f in methods))
    primitives = [name for name, f in vars(base).items() if inspect.isfunction(f)]
    for name, f in vars(cls).items():
        unused = inspect.isfunction(f) and name[0] != "_" and name not in known
        if unused and (near := nearest(name, primitives)) and near not in vars(cls):
            raise Error(
                f"{cls.__name__}.{name} is not a primitive. Did you mean {near!r}? "
                "If it is a helper, start its name with an underscore."
            )


def _names_in(code: CodeType) -> set[str]:
    inner = [_names_in(part) for part in code.co_consts if isinstance(part, CodeType)]
    return set(code.co_names).union(*inner)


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
