"""What an exported program assumes of its inputs' sizes, as a signature's conditions.

Its graph holds only the branches that those sizes take. Guards are Python text, which is parsed
and never run.
"""

import ast
import dataclasses
import math
from collections.abc import Iterable, Mapping

from qfx.errors import warn
from qfx.ir.calls.conditions import Condition
from qfx.ir.calls.signature import Signature

_LONGEST_GUARD = 10_000
_OPERATIONS = {
    **{"Add": "Add", "Mult": "Mul", "FloorDiv": "FloorDiv", "Div": "IntTrueDiv", "Mod": "Mod"},
    **{"Pow": "Pow", "Eq": "Equality", "NotEq": "Unequality", "And": "And", "Or": "Or"},
    **{"Lt": "StrictLessThan", "LtE": "LessThan", "Gt": "StrictGreaterThan", "GtE": "GreaterThan"},
    **{"Not": "Not", "max": "Max", "min": "Min", "torch.sym_float": "ToFloat"},
    **{"math.trunc": "TruncToInt", "math.floor": "FloorToInt", "math.ceil": "CeilToInt"},
}


def constrained(
    signature: Signature,
    symbols: Mapping[tuple[int, int], str],
    ranges: Mapping[str, tuple[float, float]],
    guards: Iterable[str],
) -> Signature:
    """`symbols` names the size of each dynamic (input, axis), and `ranges` bounds such names."""
    found, first = list(signature.conditions), dict[str, Condition]()
    for at, symbol in symbols.items():
        size, (low, high) = ("size", *at), ranges.get(symbol, (0, math.inf))
        if first.setdefault(symbol, size) != size:
            found.append(("Equality", size, first[symbol]))
            continue
        # PyTorch gives a least size of 2 to any axis, and does not hold a program to it.
        found += [("GreaterThan", size, int(low))] if low > 2 else []
        found += [("LessThan", size, int(high))] if high < math.inf else []
    inputs = {x.name.replace(".", "_"): i for i, x in enumerate(signature.inputs)}
    for guard in (guard for guard in guards if ".size()" in guard):
        try:
            if len(guard) > _LONGEST_GUARD:
                raise ValueError
            found.append(_condition(ast.parse(guard, mode="eval").body, inputs))
        except (KeyError, ValueError, SyntaxError, RecursionError):
            warn(f"The graph takes only the example's sizes, as qfx cannot check {guard!r:.120}.")
            fixed = tuple(dataclasses.replace(x, dynamic=()) for x in signature.inputs)
            return dataclasses.replace(signature, inputs=fixed)
    return dataclasses.replace(signature, conditions=tuple(dict.fromkeys(found)))


def _condition(node: ast.expr, inputs: Mapping[str, int]) -> Condition:
    def apply(name: str, *operands: ast.expr) -> Condition:
        return (_OPERATIONS[name], *(_condition(x, inputs) for x in operands))

    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Subscript(ast.Call(ast.Attribute(x, "size")), ast.Constant(int() as axis)):
            return ("size", inputs[_name(x)], axis)
        case ast.UnaryOp(ast.USub(), x):
            inner = _condition(x, inputs)
            return -inner if isinstance(inner, int | float) else ("Mul", -1, inner)
        case ast.BinOp(a, ast.Sub(), b):
            return apply("Add", a, ast.UnaryOp(ast.USub(), b))
        case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]):
            return apply(type(op).__name__, a, b)
        case ast.UnaryOp(unary, x):
            return apply(type(unary).__name__, x)
        case ast.BoolOp(joint, operands):
            return apply(type(joint).__name__, *operands)
        case ast.Call(function, operands):
            return apply(ast.unparse(function), *operands)
    raise ValueError


def _name(node: ast.expr) -> str:
    """From `L['batch'].masks[0]` to `batch_masks_0`."""
    match node:
        case ast.Subscript(ast.Name("L"), ast.Constant(key)):
            return f"{key!s}"
        case ast.Subscript(owner, ast.Constant(key)) | ast.Attribute(owner, key):
            return f"{_name(owner)}_{key!s}".replace(".", "_")
    raise ValueError
