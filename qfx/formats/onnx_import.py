"""A float ONNX file as an `nn.Module`, which is then captured like any other."""

import dataclasses
import functools
import inspect
import keyword
import math
import re
from collections.abc import Container, Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode

from qfx.errors import Error, summary
from qfx.formats import limits
from qfx.formats.atomic import PathLike
from qfx.formats.onnx_file import read_attributes, read_model, read_tensor
from qfx.formats.onnx_ops import ARITHMETIC, OPS, SIZE_OPS, Numbers, Sizes, dtype_of
from qfx.ir.edit import store
from qfx.ir.types import Function, Runtime

MAX_COMPUTED = 1 << 28
"""How many elements importing computes, in folded constants or in one tensor of a trial run."""


@dataclasses.dataclass(frozen=True)
class OnnxInput:
    """An input as the file declares it. A size that may vary is None."""

    name: str
    shape: tuple[int | None, ...]
    dtype: torch.dtype


class Op(nn.Module):
    """One node. Being a module gives it a name for `exclude=` and for reports.

    Attributes:
        on_sizes: Whether it computes on the result of a `Shape`, and not on tensors.
    """

    def __init__(self, node: onnx.NodeProto, attributes: dict[str, object], on_sizes: bool) -> None:
        super().__init__()
        self.op, self.attributes, self.on_sizes = node.op_type, attributes, on_sizes
        self.inputs, self.outputs = list(node.input), list(node.output)
        self.label = f"{node.name or node.op_type!r} ({node.op_type})"

    def forward(self, *operands: object) -> object:
        try:
            result = (SIZE_OPS if self.on_sizes else OPS)[self.op](*operands, **self.attributes)
        except NotImplementedError as error:
            raise _lacks(self, str(error)) from error
        if self.on_sizes:
            limits.check_sizes(np.ravel(result))
        return np.array(result, dtype=object) if self.on_sizes else result


def _lacks(op: Op, what: str) -> Error:
    return Error(f"qfx cannot import {op.label} with {what}. Quantize the PyTorch model instead.")


@functools.cache
def _number_positions(op: str) -> set[int]:
    parameters = inspect.signature(OPS[op]).parameters.values()
    return {i for i, p in enumerate(parameters) if p.annotation in (Numbers, Numbers | None)}


class OnnxModel(nn.Module):
    """Runs a file's nodes in order. Nodes on constants alone were run once, on loading.

    Attributes:
        inputs: By the name of the parameter of `forward`.
        qfx_file_names: For the `Signature` of the graph that is captured from it.
    """

    def __init__(self, graph: onnx.GraphProto, path: Path) -> None:
        super().__init__()
        self.inputs: dict[str, OnnxInput] = {}
        self._outputs = [x.name for x in graph.output]
        self._order: list[str] = []
        self._numbers: dict[str, Sizes] = {}
        self._weights: dict[str, str] = {}
        self._traced_batch: int | None = None
        constants = {x.name: read_tensor(x, path) for x in graph.initializer}
        self._foldable = MAX_COMPUTED + 4 * sum(x.numel() for x in constants.values())
        for x in graph.input:
            if x.name not in constants:
                self.inputs[_identifier(x.name, self.inputs)] = _declared(x)
        self.qfx_file_names = dict[str | int, str](enumerate(self._outputs))
        self.qfx_file_names.update((name, x.name) for name, x in self.inputs.items())
        data, sizes = {x.name for x in self.inputs.values()}, set[str]()
        for node in graph.node:
            given = set(node.input) - {""}
            on_sizes = node.op_type in SIZE_OPS and bool(given & sizes) and not given & data
            op = Op(node, read_attributes(node, path), on_sizes)
            _check(op, data, sizes, constants)
            if not given & (data | sizes):
                constants.update(self._fold(op, constants))
                continue
            (sizes if on_sizes or op.op == "Shape" else data).update(op.outputs)
            self._order.append(self._place(node.name or node.op_type, op))
        self._keep(constants)
        if missing := set(self._outputs) - data - constants.keys():
            raise Error(f"No node of {path} makes the tensor {min(missing)!r}. Export it again.")

    def _fold(self, op: Op, constants: dict[str, Tensor]) -> dict[str, Tensor]:
        operands: list[object] = [constants.get(name) for name in op.inputs]
        for i in _number_positions(op.op):
            if i < len(operands) and isinstance(x := operands[i], Tensor):
                limits.check_items(x.numel())
                operands[i] = x.reshape(-1).tolist()
        if op.op not in ("Constant", "Shape", "Identity"):
            with FakeTensorMode(allow_non_fake_inputs=True):
                self._foldable -= sum(x.numel() for x in _named(op, op(*operands)).values())
            if self._foldable < 0:
                raise limits.PastLimit(f"{MAX_COMPUTED:,} elements of computed constants")
        results = _named(op, op(*operands))
        return {k: torch.as_tensor(v.astype(np.int64)) if op.op == "Shape" else v
                for k, v in results.items()}  # fmt: skip

    def _place(self, name: str, op: Op) -> str:
        """Nest the module so that its path is the node's own name, dots and all."""
        owner: nn.Module = self
        parts = [re.sub(r"[^\w/:-]", "_", part) or "_" for part in name.split(".")]
        for i, part in enumerate(parts):
            last = i == len(parts) - 1
            while hasattr(owner, part) and (last or part not in owner._modules):
                part = parts[i] = f"{part}_"
            if part not in owner._modules:
                owner.add_module(part, op if last else nn.Module())
            owner = owner.get_submodule(part)
        return ".".join(parts)

    def _keep(self, constants: dict[str, Tensor]) -> None:
        """Store each constant in the forms that its users take: as numbers, or as a tensor."""
        tensors = dict.fromkeys(self._outputs)
        for op in self._ops():
            for i, name in enumerate(op.inputs):
                if name in constants and _takes_numbers(op, i, constants[name].ndim):
                    limits.check_items(constants[name].numel())
                    self._numbers[name] = constants[name].numpy().astype(object)
                else:
                    tensors[name] = None
        for name in filter(constants.__contains__, tensors):
            self._weights[name] = store(self, name, constants[name].contiguous())

    def _ops(self) -> list[Op]:
        return [op for op in map(self.get_submodule, self._order) if isinstance(op, Op)]

    def run(self, *args: Tensor, **kwargs: Tensor) -> Tensor | tuple[Tensor, ...]:
        given = inspect.signature(self.forward).bind(*args, **kwargs).arguments
        values: dict[str, Runtime] = {}
        for parameter, declared in self.inputs.items():
            _check_shape(declared, given[parameter])
            values[declared.name] = given[parameter]
        batch = next(iter(values.values())).shape[0] if self._traced_batch else None
        for name, path in self._weights.items():
            values[name] = functools.reduce(getattr, path.split("."), self)
        ops = self._ops()
        last_use = {name: op for op in ops for name in op.inputs}
        for op in ops:
            operands = [self._operand(op, i, values) for i in range(len(op.inputs))]
            if batch is not None and op.op in ("Reshape", "Expand") and not op.on_sizes:
                self._free_batch(op, operands[1], batch)
            values |= _named(op, op(*operands))
            for name in op.inputs:
                if last_use[name] is op and name not in self._outputs:
                    values.pop(name, None)
        results = tuple(values[name] for name in self._outputs)
        return results[0] if len(results) == 1 else results

    def _operand(self, op: Op, position: int, values: dict[str, object]) -> Runtime:
        name = op.inputs[position]
        known = self._numbers.get(name)
        usable = known is not None and _takes_numbers(op, position, known.ndim)
        value = known if usable else values.get(name)
        if not isinstance(value, np.ndarray):
            return value
        if position in _number_positions(op.op):
            return value.reshape(-1).tolist()
        return value if op.on_sizes else value.item()

    def _free_batch(self, op: Op, shape: list[int], batch: int) -> None:
        """An exporter writes a fixed batch size into the first entry of a constant shape."""
        assert self._traced_batch
        constant = op.inputs[1] in self._numbers and op.inputs[0] not in self._weights
        if constant and shape and shape[0] > 0 and shape[0] % self._traced_batch == 0:
            shape[0] = shape[0] // self._traced_batch * batch

    def _take_any_batch(self) -> None:
        """Make a fixed batch size dynamic, if two batches give the same together as one by one."""
        declared = self.inputs
        firsts = {x.shape[0] if x.shape else None for x in declared.values()}
        if len(firsts) != 1 or not (size := firsts.pop()):
            return
        if sum(math.prod(n or 64 for n in x.shape) for x in declared.values()) > MAX_COMPUTED:
            return
        generator = torch.Generator().manual_seed(0)
        first, second = ([_sample(x, generator) for x in declared.values()] for _ in range(2))
        self._traced_batch = size
        self.inputs = {
            name: dataclasses.replace(x, shape=(None, *x.shape[1:])) for name, x in declared.items()
        }
        try:
            with FakeTensorMode(allow_non_fake_inputs=True), _Bounded():
                self(*first)
            with torch.no_grad():
                both = map(torch.cat, zip(first, second, strict=True))
                results = [self(*first), self(*second), self(*both)]
            columns = zip(*(r if isinstance(r, tuple) else (r,) for r in results), strict=True)
            independent = all(_is_concatenation(*column) for column in columns)
        except (RuntimeError, IndexError, ValueError):
            independent = False
        if not independent:
            self.inputs, self._traced_batch = declared, None


class _Bounded(TorchFunctionMode):
    """Stops a run on fake tensors at the first that is too large for a trial on real ones."""

    def __torch_function__(
        self,
        func: Function,
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            limits.check_shape(result.shape)
            if result.numel() > MAX_COMPUTED:
                raise ValueError("too large to try")
        return result


def import_onnx(path: PathLike) -> OnnxModel:
    """A float ONNX file as a module. Its submodules have the names of the file's nodes."""

    def forward(self: OnnxModel, *args: Tensor, **kwargs: Tensor) -> object:
        return self.run(*args, **kwargs)

    try:
        graph = read_model(Path(path)).graph
        # A class of its own, so that `forward` can show this file's inputs as its parameters.
        model = type("OnnxModel", (OnnxModel,), {"forward": forward})(graph, Path(path))
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(name, kind) for name in ("self", *model.inputs)]
        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        model._take_any_batch()
    except limits.PastLimit as error:
        raise Error(f"{path} is {error}. If it is a real model, quantize it in parts.") from None
    except (RuntimeError, LookupError, TypeError, ValueError) as error:
        raise Error(
            f"{path} cannot be imported ({summary(error)}). Check it with `onnx.checker`."
        ) from error
    return model.eval()


def _check(op: Op, data: set[str], sizes: set[str], constants: dict[str, Tensor]) -> None:
    try:
        inspect.signature(OPS[op.op]).bind(*op.inputs, **op.attributes)
    except TypeError as error:
        raise _lacks(op, f"these inputs and attributes ({error})") from error
    if op.op not in ("Split", "Dropout", "LayerNormalization") and any(op.outputs[1:]):
        raise _lacks(op, "more than one output")
    for i, name in enumerate(op.inputs):
        as_numbers = i in _number_positions(op.op)
        if name and name not in data and name not in sizes and name not in constants:
            raise Error(f"{op.label} reads {name!r}, which no node before it makes.")
        if as_numbers and name in data:
            raise _lacks(op, f"an input {name!r} that is computed from the data")
        if name in sizes and not (as_numbers or op.on_sizes):
            raise _lacks(op, f"the sizes {name!r} as a tensor")


def _takes_numbers(op: Op, position: int, rank: int) -> bool:
    scalar = op.op in ARITHMETIC and position == 1 and rank == 0
    return scalar or op.on_sizes or position in _number_positions(op.op)


def _named(op: Op, result: object) -> dict[str, Runtime]:
    return dict(zip(op.outputs, result if isinstance(result, tuple) else [result], strict=False))


def _identifier(name: str, taken: Container[str]) -> str:
    name = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII) or "_"
    while keyword.iskeyword(name) or name == "self" or name in taken:
        name += "_"
    return name


def _declared(x: onnx.ValueInfoProto) -> OnnxInput:
    kind = x.type.tensor_type
    shape = tuple(size.dim_value if size.dim_value > 0 else None for size in kind.shape.dim)
    limits.check_shape([size or 1 for size in shape])
    return OnnxInput(x.name, shape, dtype_of(kind.elem_type))


def _check_shape(declared: OnnxInput, x: Tensor) -> None:
    sizes = zip(declared.shape, x.shape, strict=False)
    if declared.shape and (
        x.ndim != len(declared.shape) or any(a is not None and a != b for a, b in sizes)
    ):
        shown = ", ".join("any" if size is None else str(size) for size in declared.shape)
        raise Error(f"The file's input {declared.name!r} has shape ({shown}), not {tuple(x.shape)}")


def _sample(x: OnnxInput, generator: torch.Generator) -> Tensor:
    values = torch.rand([size or 64 for size in x.shape], generator=generator)
    return (values * 2 if x.dtype.is_floating_point else values.round()).to(x.dtype)


def _is_concatenation(first: Tensor, second: Tensor, both: Tensor) -> bool:
    if not first.ndim or both.shape != (2 * len(first), *first.shape[1:]):
        return False
    apart = torch.cat([first, second]).double()
    noise = torch.finfo(both.dtype).eps * 100 if both.is_floating_point() else 0
    return bool((both.double() - apart).norm() <= noise * apart.norm())
