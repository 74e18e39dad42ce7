"""Conditions on the sizes of a graph's inputs, as plain data that can be saved and checked.

A condition is a number, `("size", input, axis)`, or `(operation, *conditions)`.
"""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence

from qfx.errors import Error
from qfx.ir.types import Function, Handle, Runtime

Condition = Runtime


def _power(base: float, exponent: float) -> float:
    if abs(base) > 1 and exponent * math.log2(abs(base)) > 128:
        raise Error(
            "A condition on the inputs' sizes has a power past 2^128. Capture the model anew."
        )
    return base**exponent


# By the names of the classes that SymPy and PyTorch use for them.
_OPERATIONS: dict[str, Function] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": _power,
    "Max": max,
    "Min": min,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "ToFloat": float,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "And": lambda *terms: all(terms),
    "Or": lambda *terms: any(terms),
    "Not": operator.not_,
}
_SIGNS = {"Add": "+", "Mul": "*", "FloorDiv": "//", "Mod": "%", "PythonMod": "%"}
_SIGNS |= {"Equality": "==", "Unequality": "!=", "LessThan": "<=", "StrictLessThan": "<"}
_SIGNS |= {"GreaterThan": ">=", "StrictGreaterThan": ">", "And": "and", "Or": "or"}


def encode(expression: Handle, axes: Mapping[Handle, tuple[int, int]]) -> Condition:
    """From a SymPy expression, given the input and axis of each symbol. KeyError if it cannot."""
    if expression.is_Symbol:
        return ("size", *axes[expression])
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    name = type(expression).__name__
    if name not in _OPERATIONS:
        raise KeyError(name)
    return (name, *(encode(part, axes) for part in expression.args))


def evaluate(condition: Condition, shapes: Sequence[Sequence[int]]) -> float:
    if isinstance(condition, int | float):
        return condition
    if condition[0] == "size":
        return shapes[condition[1]][condition[2]]
    return _OPERATIONS[condition[0]](*[evaluate(part, shapes) for part in condition[1:]])


def hold(conditions: Iterable[Condition], shapes: Sequence[Sequence[int]]) -> bool:
    return all(evaluate(condition, shapes) for condition in conditions)


def sizes_in(condition: Condition) -> set[Condition]:
    if isinstance(condition, int | float):
        return set()
    return {condition} if condition[0] == "size" else set().union(*map(sizes_in, condition[1:]))


def show(condition: Condition, names: Sequence[str]) -> str:
    if isinstance(condition, int | float):
        return str(condition)
    if condition[0] == "size":
        return f"{names[condition[1]]}.shape[{condition[2]}]"
    parts = [show(part, names) for part in condition[1:]]
    if condition[0] in _SIGNS:
        return "(" + f" {_SIGNS[condition[0]]} ".join(parts) + ")"
    return f"{condition[0]}({', '.join(parts)})"
