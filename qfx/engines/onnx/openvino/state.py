"""OpenVINO's stateful models, in the form that it fuses into attention with its own cache:

ReadValue → Gather(rows) → Concat(new) → Assign
                               └→ ScaledDotProductAttention
"""

import collections
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.fx import GraphModule

from qfx.converters.builder import Builder, Size, Value
from qfx.converters.network import Network, is_static
from qfx.converters.table import shape_of
from qfx.engines import forking
from qfx.engines.onnx.openvino.builder import OpenVinoBuilder
from qfx.engines.onnx.openvino.facts import Fact
from qfx.engines.sizes import formula, input_shapes
from qfx.engines.wrappers import Program
from qfx.engines.wrappers.bound import converted
from qfx.engines.wrappers.checked import Attempt, Checked
from qfx.errors import EngineFailure, Error
from qfx.ir.calls.cache import Held
from qfx.ir.edit import results_of, value_of
from qfx.ir.module import Module
from qfx.ir.types import Handle, Runtime

_ATTENTION = "FusedAttention"
_IDLE_REQUESTS = 2
_ZERO = torch.zeros(1, dtype=torch.int64, device="cpu")


class StatefulBuilder(OpenVinoBuilder):
    """Keeps attention whole, as a node that only `extension` can read."""

    def __init__(self, name: str, saturates: bool, linear_as_conv: bool | None) -> None:
        super().__init__(name, saturates, linear_as_conv)
        self._masks: dict[str, tuple[str, str]] = {}
        self._grouping: dict[str, Value] = {}
        self._grouped: dict[str, Value] = {}

    def reshape(self, x: Value, shape: Sequence[int | Value]) -> str:
        """Follow (B, H, L, D) → (B, H, 1, L, D) → (B, H, G, L, D) → (B, H × G, L, D)."""
        result = super().reshape(x, shape)
        if x.rank == 4 and _are([*x.shape[:2], 1, *x.shape[2:]], shape):
            self._grouping[result] = x
        elif x.handle in self._grouping and _are(
            [x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:]], shape
        ):
            self._grouped[result] = self._grouping[x.handle]
        return result

    def expand(self, x: Value, shape: Sequence[int | Value]) -> str:
        result = super().expand(x, shape)
        if x.handle in self._grouping and _are(
            [*x.shape[:2], *x.shape[3:]], [*shape[:2], *shape[3:]]
        ):
            self._grouping[result] = self._grouping[x.handle]
        return result

    def slice(self, x: Value, axis: int, start: int | Value, length: int | Value, step: int) -> str:
        """With this and `concat`, it recognises a rotary embedding, and has one kernel for it."""
        if isinstance(start, int) and isinstance(length, int) and start + length == x.shape[axis]:
            length = 2**63 - 1 - start if step == 1 else length
        return super().slice(x, axis, start, length, step)

    def split(self, x: Value, lengths: Sequence[int], axis: int) -> list[str]:
        """Slices with dynamic shapes would cost more than a joined product saves."""
        if not (self.has(x, Fact.FLOAT_SUMS) or self.is_from(x, "Add")) or 0 in lengths:
            raise self.lacks("such a split")
        self.node("Split", x, self.vector(lengths), axis=axis)
        self.ops()[-1].count = len(lengths)
        return self.ops()[-1].outputs

    def concat(self, xs: Sequence[Value], axis: int) -> str:
        return super().concat(xs, -1 if axis == xs[0].rank - 1 else axis)

    def _for_each_head(self, x: Value) -> Value | str:
        """Heads that several queries share, repeated in the one way that it recognises."""
        source = self._grouped.get(x.handle)
        if source is None or source.shape[::2] != x.shape[::2] or not is_static(*x.shape[1::2]):
            return x
        groups = self.node("Unsqueeze", source, self.vector([2]))
        groups = self.node(
            "Expand", groups, self.vector([1, 1, x.shape[1] // source.shape[1], 1, 1])
        )
        return self.node("Reshape", groups, self.vector([0, x.shape[1], -1, x.shape[3]]))

    def attention(
        self, query: Value, key: Value, value: Value, mask: Value | None, scale: float
    ) -> str:
        shapes = [x.shape[:2] for x in (query, key, value) if x.rank == 4]
        if shapes != [query.shape[:2]] * 3 or (mask is not None and mask.rank != 4):
            raise self.lacks("fused attention that broadcasts")
        factor = self.constant(torch.tensor(scale, dtype=torch.float32))
        operands = query, self._for_each_head(key), self._for_each_head(value)
        if mask is None:
            nothing = self.constant(torch.zeros(1, 1, 1, 1, dtype=torch.float32))
            return self.node(_ATTENTION, *operands, nothing, factor)
        if mask.handle not in self._masks:
            self._masks[mask.handle] = self._finite(mask)
        additive, visible = self._masks[mask.handle]
        return self.node("Mul", self.node(_ATTENTION, *operands, additive, factor), visible)

    def _finite(self, mask: Value) -> tuple[str, str]:
        """A mask that makes no NaN of a row that it hides, and a factor of 0 for each such row."""
        zero, lowest, hidden = (
            self.constant(torch.tensor(x, dtype=torch.float32))
            for x in (0, torch.finfo(torch.float32).min, -torch.inf)
        )
        if mask.dtype == torch.bool:
            additive, shown = self.node("Where", mask, zero, lowest), mask.handle
        else:
            additive, shown = self.node("Max", mask, lowest), self.node("Less", hidden, mask)
        ones = self.node("Cast", shown, to=onnx.TensorProto.FLOAT)
        return additive, self.node("ReduceMax", ones, self.vector([3]))


def _are(sizes: Sequence[Size], shape: Sequence[int | Value]) -> bool:
    """Whether two shapes have the same fixed sizes, and vary on the same axes."""
    return [n if is_static(n) else None for n in sizes] == [
        n if is_static(n) else None for n in shape
    ]


def extension() -> Handle:
    frontend = importlib.import_module("openvino.frontend.onnx")
    op = "opset13.ScaledDotProductAttention"
    return frontend.OpExtension(op, _ATTENTION, {}, {"causal": False})


def keep_state(openvino: ModuleType, network: Handle, count: int) -> None:
    """Turn the last inputs and outputs into variables. Two inputs are added: rows, and a 0."""
    ops, util = importlib.import_module("openvino.opset13"), openvino.op.util
    rows = ops.parameter([-1], np.int32, name="state:rows")
    # With a constant 0 in its first shape, a variable could not be set to any other.
    zero, count_rows = ops.parameter([1], np.int64, name="state:zero"), ops.shape_of(rows)
    pairs = zip(network.get_parameters()[-count:], network.get_results()[-count:], strict=True)
    for index, (parameter, result) in enumerate(pairs):
        info = util.VariableInfo()
        info.data_shape, info.data_type = parameter.partial_shape, parameter.element_type
        info.variable_id = str(index)
        variable = util.Variable(info)
        sizes = [
            ops.constant([n.min_length], np.int64) if n.is_static else zero if axis else count_rows
            for axis, n in enumerate(info.data_shape)
        ]
        start = ops.broadcast(ops.constant(0, parameter.element_type), ops.concat(sizes, 0))
        old = ops.gather(ops.read_value(start, variable), rows, ops.constant(0))
        parameter.output(0).replace(old.output(0))
        network.add_variables([variable])
        assign = ops.assign(old, variable)  # It takes a node, which may have several outputs.
        assign.input(0).replace_source_output(_past_identities(result.input_value(0)))
        network.add_sinks([assign])
        network.remove_result(result)
        result.input(0).replace_source_output(ops.constant(0).output(0))
        network.remove_parameter(parameter)
    network.add_parameters([rows, zero])
    network.validate_nodes_and_infer_types()


def _past_identities(output: Handle) -> Handle:
    while output.get_node().get_type_name() == "Identity":
        output = output.get_node().input_value(0)
    return output


def _counting(count: int) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device="cpu")


class Request:
    """An inference request and its variables. Reordering rows is left to the next run."""

    def __init__(self, openvino: ModuleType, compiled: Handle, weights: object) -> None:
        self._tensor, self._weights = openvino.Tensor, weights
        self._request = compiled.create_infer_request()
        self._given: dict[int, object] = {}
        self._variables = sorted(self._request.query_state(), key=lambda x: int(x.name))
        self._rows = self._in_order = _counting(0)

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        request, given = self._request, [*inputs, self._rows, _ZERO]
        try:
            for i, x in enumerate(given):
                # A loop passes some tensors again and again. The request keeps their memory.
                if self._given.get(i) != (place := (x.data_ptr(), x.shape)):
                    array = x.detach().numpy()
                    request.set_input_tensor(i, self._tensor(array, shared_memory=array.size > 0))
                    self._given[i] = place
            with forking.running:
                request.infer(share_outputs=True)
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[-1][:200]
            raise EngineFailure(f"it could not run the graph so: {cause}") from error
        self._rows = self._in_order
        return [torch.from_numpy(x.data.copy()) for x in request.output_tensors]

    def write(self, state: Sequence[Tensor]) -> None:
        self._request.reset_state()
        self._given.clear()
        for variable, x in zip(self._variables, state, strict=True):
            if x.numel():
                variable.state = self._tensor(x.numpy())
        self._rows = self._in_order = _counting(len(state[0]))

    def read(self) -> list[Tensor]:
        return [torch.from_numpy(x.state.data[self._rows.numpy()]) for x in self._variables]

    def reorder(self, rows: Tensor) -> None:
        self._rows = self._rows[rows]
        self._in_order = _counting(len(rows))


class Stateful:
    """The program of a graph with dynamic shapes, whose last input and output are `Held`."""

    def __init__(
        self, part: Module, count: int, builder: Builder, compile: Callable[[], Handle]
    ) -> None:
        inputs = list(map(value_of, part.graph.find_nodes(op="placeholder")))
        results = list(map(value_of, results_of(part)))
        self._count, self._compile = count, compile
        self._boundary = [Network(builder).boundary_type(x.dtype) for x in inputs]
        self._types = [x.dtype for x in results]
        self._old, self._new = (list(map(shape_of, xs[-count:])) for xs in (inputs, results))
        # A library's interface sees to it that the state has the sizes of the other inputs.
        others = input_shapes(part)[:-count] if part.signature.supplies_state else []
        self._follows = _follow_the_first(self._old, self._new, others)
        self._next = formula(input_shapes(part), self._new[0])
        self.idle = collections.deque[Request](maxlen=_IDLE_REQUESTS)
        self.compiled: Handle = None

    def __call__(self, *inputs: Runtime) -> list[Runtime]:
        *given, held = inputs
        if isinstance(held, _InEngine) and held.program is self and held.request:
            request, held.request = held.request, None
        else:
            request = self._holding(held.read())
        own = converted(given, self._boundary[: -self._count])
        outputs = request.run([x.contiguous() for x in own])
        held = _InEngine(self, request, self._next([x.shape for x in inputs]))
        return [*converted(outputs, self._types[: -self._count]), held]

    def _holding(self, tensors: Sequence[Tensor]) -> Request:
        if self.compiled is None:
            if not self._follows:
                raise EngineFailure("its tensors do not all have rows, and grow as the first does")
            with forking.compiling:
                self.compiled = self.compiled or self._compile()
        try:
            request = self.idle.pop()
        except IndexError:
            request = self.compiled.request()
        own = converted(tensors, self._boundary[-self._count :])
        request.write([x.detach().cpu().contiguous() for x in own])
        return request

    def read(self, request: Request) -> list[Tensor]:
        return converted(request.read(), self._types[-self._count :])


def checked(attempts: Sequence[Attempt], part: GraphModule, engine: str) -> Program:
    """An empty cache and a filled one take other kernels, so each gets a check."""
    empty, filled = (Checked(part, engine, attempts, shapes=1) for _ in range(2))
    return lambda *inputs: (empty if 0 in inputs[-1].shape else filled)(*inputs)


class _InEngine(Held):
    """A request's variables. The next call takes the request, and leaves only what was read."""

    def __init__(self, program: Stateful, request: Request, shape: Sequence[int]) -> None:
        super().__init__([])
        self.program, self._shape = program, tuple(shape)
        self.request: Request | None = request

    @property
    def shape(self) -> Sequence[int]:
        return self._shape

    def read(self) -> list[Tensor]:
        if not self._tensors and self.request:
            self._tensors = self.program.read(self.request)
        if not self._tensors:
            raise Error(
                "A call with this cache failed, and the cache is lost. An index may be out of "
                "range, or an integer too large for the engine. Check the inputs, and that the "
                "text is not too long, and start again."
            )
        return self._tensors

    def reorder(self, rows: Tensor) -> None:
        if self.request:  # It would not check the indices.
            self.request.reorder(torch.arange(self._shape[0]).index_select(0, rows.cpu()))
        super().reorder(rows)
        self._shape = (len(rows), *self._shape[1:])

    def __del__(self) -> None:
        """A new request takes long to make, but an idle one holds its last cache's memory."""
        if self.request:
            self.program.idle.append(self.request)


def _follow_the_first(
    old: Sequence[Sequence[Size]], new: Sequence[Sequence[Size]], others: Sequence[Sequence[Size]]
) -> bool:
    """Whether all the state has rows, and its first tensor or `others` tell all its sizes."""
    told = {size for shape in (old[0], *others) for size in shape}
    first = {
        x: y for a, b in zip(old, new, strict=True) for x, y in zip(a, b, strict=False) if x in told
    }
    return all(
        len(a) == len(b) > 0
        and a[0] == b[0] == old[0][0]
        and all(y == (x if is_static(x) else first.get(x)) for x, y in zip(a, b, strict=True))
        for a, b in zip(old, new, strict=True)
    )
