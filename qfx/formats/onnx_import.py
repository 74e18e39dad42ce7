"""A float ONNX file as an `nn.Module`, which is then captured like any other."""

import dataclasses
import functools
import inspect
import keyword
import math
import re
from collections.abc import Container, Iterable, Sequence
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode

from qfx.errors import Error, summary
from qfx.formats import limits
from qfx.formats.atomic import PathLike
from qfx.formats.onnx_file import opset_of, read_attributes, read_model, read_tensor
from qfx.formats.onnx_ops.node import Op, lacks, number_positions
from qfx.formats.onnx_ops.operands import dtype_of
from qfx.formats.onnx_ops.sizes import MAX_SIZES, Sizes, decided
from qfx.ir import private
from qfx.ir.edit import store
from qfx.ir.private import FakeTensorMode, tree_leaves
from qfx.ir.types import Function, Runtime

MAX_COMPUTED = 1 << 28
"""How many elements importing computes, in folded constants or in one tensor of a trial run."""

_SHAPE_INPUTS = {"Reshape": 1, "Expand": 1, "Resize": 3}


@dataclasses.dataclass(frozen=True)
class OnnxInput:
    """An input as the file declares it. A size that may vary is None."""

    name: str
    shape: tuple[int | None, ...]
    dtype: torch.dtype


@dataclasses.dataclass(frozen=True)
class _Step:
    """The path of an `Op`, or an `If` with the steps and the results of "else" and of "then"."""

    name: str
    inputs: list[str]
    outputs: list[str]
    branches: Sequence[tuple[list["_Step"], list[str]]] = ()


@dataclasses.dataclass
class _Scope:
    """What a file's nodes have made so far.

    Attributes:
        variables: For each value that is no constant, whether it depends on the inputs' values,
            and not only on their sizes.
    """

    path: Path
    opset: int
    constants: dict[str, Tensor]
    variables: dict[str, bool]

    def check(self, label: str, inputs: Iterable[str], as_numbers: Container[int]) -> None:
        for i, name in enumerate(inputs):
            if name and name not in self.variables and name not in self.constants:
                raise Error(f"{label} reads {name!r}, which no node before it makes.")
            if i in as_numbers and self.variables.get(name):
                raise lacks(label, f"an input {name!r} that is computed from the data")


class OnnxModel(nn.Module):
    """Runs a file's nodes in order. Nodes on constants alone were run once, on loading.

    Attributes:
        inputs: By the name of the parameter of `forward`.
        qfx_file_names: For the `Signature` of the graph that is captured from it.
    """

    def __init__(self, model: onnx.ModelProto, path: Path) -> None:
        super().__init__()
        graph = model.graph
        self.inputs: dict[str, OnnxInput] = {}
        self._outputs = [x.name for x in graph.output]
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
        variables = {x.name: True for x in self.inputs.values()}
        self._steps = self._read(graph.node, _Scope(path, opset_of(model), constants, variables))
        if missing := set(self._outputs) - variables.keys() - constants.keys():
            raise Error(f"No node of {path} makes the tensor {min(missing)!r}. Export it again.")
        self._keep(constants)

    def _read(self, nodes: Iterable[onnx.NodeProto], scope: _Scope) -> list[_Step]:
        steps: list[_Step] = []
        for node in nodes:
            if node.op_type == "If":
                steps.append(self._read_branches(node, scope))
                continue
            op = Op(node, read_attributes(node, scope.path), scope.opset)
            scope.check(op.label, op.inputs, number_positions(op.op))
            if not scope.variables.keys() & op.inputs:
                scope.constants.update(self._fold(op, scope.constants))
                continue
            read = op.inputs[: {"Shape": 0, "Size": 0, "CastLike": 1}.get(op.op)]
            scope.variables |= dict.fromkeys(op.outputs, any(map(scope.variables.get, read)))
            scope.variables.pop("", None)
            steps.append(_Step(self._place(node.name or node.op_type, op), op.inputs, op.outputs))
        return steps

    def _read_branches(self, node: onnx.NodeProto, scope: _Scope) -> _Step:
        """Exporters write an `If` for code that depends on a size, as `squeeze` does."""
        label = f"{node.name or 'If'!r} (If)"
        scope.check(label, node.input, {0})
        bodies = {a.name: a.g for a in node.attribute}
        branches, results = [], list[str]()
        for body in (bodies["else_branch"], bodies["then_branch"]):
            scope.constants.update((x.name, read_tensor(x, scope.path)) for x in body.initializer)
            steps, names = self._read(body.node, scope), [x.name for x in body.output]
            scope.check(label, names, ())
            branches.append((steps, names))
            results += names
        scope.variables |= dict.fromkeys(node.output, any(map(scope.variables.get, results)))
        inner = [name for steps, _ in branches for step in steps for name in step.inputs]
        return _Step(label, [*node.input, *inner, *results], list(node.output), branches)

    def _fold(self, op: Op, constants: dict[str, Tensor]) -> dict[str, Tensor]:
        operands = [constants.get(name) for name in op.inputs]
        known = {i: Sizes.constant(x) for i in number_positions(op.op)
                 if i < len(operands) and (x := operands[i]) is not None}  # fmt: skip
        if op.op not in ("Constant", "Shape", "Size", "Identity"):
            with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()):
                made = tree_leaves(op(*operands, known=known))
            # What has a size that depends on the values is no larger than its operands.
            self._foldable -= sum(n for x in made if isinstance(n := x.numel(), int))
            if self._foldable < 0:
                raise limits.PastLimit(f"{MAX_COMPUTED:,} elements of computed constants")
        return {name: _tensor(x) for name, x in op(*operands, known=known).items()}

    def _place(self, name: str, op: Op) -> str:
        """Nest the module so that its path is the node's own name, dots and all."""
        owner: nn.Module = self
        parts = [re.sub(r"[^\w/:-]", "_", part) or "_" for part in name.split(".")]
        for i, part in enumerate(parts):
            last, children = i == len(parts) - 1, private.members_of(owner)[2]
            while hasattr(owner, part) and (last or part not in children):
                part = parts[i] = f"{part}_"
            if part not in children:
                owner.add_module(part, op if last else nn.Module())
            owner = owner.get_submodule(part)
        return ".".join(parts)

    def _keep(self, constants: dict[str, Tensor]) -> None:
        """Store each constant that is read: as a tensor, and if it is small as numbers too."""
        for name in dict.fromkeys([*self._outputs, *(n for x in self._steps for n in x.inputs)]):
            if (x := constants.get(name)) is None:
                continue
            if not isinstance(x, Tensor):
                raise Error(f"qfx cannot import the constant sequence {name!r}. Fold it away.")
            if x.numel() <= MAX_SIZES:
                self._numbers[name] = Sizes.constant(x)
            self._weights[name] = store(self, name, x.contiguous())

    def run(self, *args: Tensor, **kwargs: Tensor) -> Tensor | tuple[Tensor, ...]:
        given = inspect.signature(self.forward).bind(*args, **kwargs).arguments
        values: dict[str, Runtime] = {}
        for parameter, declared in self.inputs.items():
            _check_shape(declared, given[parameter])
            values[declared.name] = given[parameter]
        batch = next(iter(values.values())).shape[0] if self._traced_batch else None
        for name, path in self._weights.items():
            values[name] = functools.reduce(getattr, path.split("."), self)
        last_use = {name: step for step in self._steps for name in step.inputs}
        for step in self._steps:
            self._run_step(step, values, batch)
            for name in step.inputs:
                if last_use[name] is step and name not in self._outputs:
                    values.pop(name, None)
        results = tuple(_tensor(values[name]) for name in self._outputs)
        return results[0] if len(results) == 1 else results

    def _run_step(self, step: _Step, values: dict[str, Runtime], batch: int | None) -> None:
        if step.branches:
            condition = self._numbers.get(step.inputs[0], values[step.inputs[0]])
            chosen = decided(condition.values.item()) if isinstance(condition, Sizes) else None
            if chosen is None:
                raise lacks(step.name, "a condition that depends on a dynamic size")
            steps, results = step.branches[chosen]
            for inner in steps:
                self._run_step(inner, values, batch)
            made = [self._numbers.get(name, values[name]) for name in results]
            values.update(zip(step.outputs, made, strict=True))
            return
        op = self.get_submodule(step.name)
        known = {i: self._numbers[n] for i, n in enumerate(step.inputs) if n in self._numbers}
        at = _SHAPE_INPUTS.get(str(op.op), -1)
        if batch is not None and at in known and step.inputs[0] not in self._weights:
            data = isinstance(values[step.inputs[0]], Tensor)
            known[at] = self._with_batch(known[at], batch) if data else known[at]
        values |= op(*map(values.get, step.inputs), known=known)

    def _with_batch(self, shape: Sizes, batch: int) -> Sizes:
        """An exporter writes a fixed batch size into the first entry of a constant shape."""
        assert self._traced_batch
        sizes = shape.numbers()
        if sizes and sizes[0] > 0 and sizes[0] % self._traced_batch == 0:
            sizes[0] = sizes[0] // self._traced_batch * batch
        return Sizes.of(sizes)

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
        except limits.PastLimit:
            raise
        except (Error, RuntimeError, IndexError, ValueError, ArithmeticError):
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
        proto = read_model(Path(path))
        # A class of its own, so that `forward` can show this file's inputs as its parameters.
        model = type("OnnxModel", (OnnxModel,), {"forward": forward})(proto, Path(path))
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


def _tensor(value: Runtime) -> Tensor:
    return value.tensor() if isinstance(value, Sizes) else value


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
