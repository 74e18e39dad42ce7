"""Counting an op's multiply-adds.

An op that PyTorch writes in terms of others is run without data, and those are counted. The
products inside elementwise ops, norms and pools are not.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils.flop_counter import flop_registry

from qfx.ir import private
from qfx.ir.analysis.recurrent import RECURRENT
from qfx.ir.edit import arguments, attribute, is_pointwise, nodes_in, op_of, owner_of, value_of
from qfx.ir.private import Op, TorchDispatchMode
from qfx.ir.types import Function, Runtime

aten = torch.ops.aten
_KNOWN = ("aten", "prims", "quantized_decomposed", "torchao", "qfx", "qfx_fused")
Keywords = Mapping[str, object]
Shape = Callable[[object], Sequence[int]]


def _broadcast(_: object, *operands: torch.Tensor) -> int:
    return math.prod(torch.broadcast_shapes(*(x.shape for x in operands[:2])))


def _trilinear(_: object, *args: Runtime) -> int:
    shapes = [list(x.shape) for x in args[:3]]
    for shape, axes in zip(shapes, args[3:6], strict=True):
        for axis in sorted(axes):
            shape.insert(axis, 1)
    return math.prod(torch.broadcast_shapes(*shapes))


def _cell(
    _: object, x: Tensor, state: object, own: Tensor, recurrent: Tensor, *biases: object
) -> int:
    return math.prod(x.shape[:-1]) * (own.numel() + recurrent.numel())


# From the result and the arguments. Solvers and FFTs get the leading term, without its factor.
_RULES: dict[str, Function] = {
    "dot vdot mv": lambda _, a, b: a.numel(),
    "addmv": lambda _, c, a, b: a.numel(),
    "addr": lambda out, *_: out.numel(),
    "addbmm": lambda _, c, a, b: a.numel() * b.shape[-1],
    "_addmm_activation": lambda out, c, a, b: out.numel() * a.shape[-1],
    "linalg_vecdot cosine_similarity": _broadcast,
    "cdist _cdist_forward _euclidean_dist _int_mm _weight_int8pack_mm _grouped_mm": (
        lambda out, a, *_: out.numel() * a.shape[-1]
    ),
    "pdist _pdist_forward": lambda _, a, *p: math.comb(len(a), 2) * a.shape[-1],
    "conv_tbc deform_conv2d": lambda out, x, w, *_: (
        out.numel() * w.numel() // (w.shape[-1] if w.ndim == 3 else len(w))
    ),
    "_trilinear": _trilinear,
    "affine_grid_generator": lambda out, theta, *_: out.numel() * theta.shape[-1],
    "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell": _cell,
    "linalg_inv_ex linalg_cholesky_ex linalg_lu_factor_ex linalg_lu linalg_qr linalg_pinv "
    "linalg_eig linalg_lstsq linalg_matrix_exp cholesky_inverse _linalg_solve_ex _linalg_svd "
    "_linalg_eigh _linalg_det _linalg_slogdet": lambda _, a, *rest: a.numel() * min(a.shape[-2:]),
    "linalg_solve_triangular cholesky_solve": lambda out, *_: out.numel() * out.shape[-2],
    "_fft_r2c _fft_c2r _fft_c2c": lambda _, x, axes, *rest: (
        x.numel() * sum(x.shape[axis].bit_length() for axis in axes)
    ),
}
_RULE_OF = {name: rule for names, rule in _RULES.items() for name in names.split()}


class _Counter(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(
        self,
        func: Op,
        types: object,
        args: Sequence[object] = (),
        kwargs: Keywords | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if not _has_formula(func):
            with self:
                result = func.decompose(*args, **kwargs)
            return func(*args, **kwargs) if result is NotImplemented else result
        result = func(*args, **kwargs)
        self.total += _by_formula(func, result, args, kwargs)
        return result


def _has_formula(op: Op) -> bool:
    return private.name_of(op) in _RULE_OF or op.overloadpacket in flop_registry


def _by_formula(op: Op, result: object, args: Sequence[object], kwargs: Keywords) -> int:
    if private.name_of(op) in _RULE_OF:
        return _RULE_OF[private.name_of(op)](result, *args)
    return flop_registry[op.overloadpacket](*args, **kwargs, out_val=result) // 2


def bodies_of(node: Node) -> list[GraphModule]:
    """The graphs that a higher-order op calls, such as the branches of a `cond`."""
    found = [attribute(owner_of(node), x) for x in node.all_input_nodes if x.op == "get_attr"]
    return [body for body in found if isinstance(body, GraphModule)]


def count(node: Node, shape: Shape, inner: Callable[[Node, Shape], int]) -> int:
    """For an op without a role. `inner` counts each node in the bodies of a higher-order op."""
    op = node.target
    if isinstance(op, private.HigherOrderOperator):
        return _higher_order(node, shape, inner)
    if not isinstance(op, private.OpOverload) or op.is_view or is_pointwise(node):
        return 0
    if op_of(node) in [overload.overloadpacket for overload in RECURRENT.values()]:
        weights = [shape(weight) for weight in arguments(node)["params"]]
        rows = math.prod(shape(node.args[0])[:-1])
        return rows * sum(math.prod(w) for w in weights if len(w) == 2)
    if not (_has_formula(op) or op._can_decompose()):
        return _as_a_product(node, shape) if is_unknown(node) else 0
    example = functools.partial(_example, shape)
    args, kwargs = map_arg(node.args, example), map_arg(node.kwargs, example)
    if _has_formula(op):
        return _by_formula(op, example(node), args, kwargs)
    # Where an op goes on to read values, which these tensors lack, the count so far stands.
    with _Counter() as counter, contextlib.suppress(RuntimeError, TypeError, IndexError):
        op(*args, **{**kwargs, **({"device": "meta"} if "device" in kwargs else {})})
    return counter.total


def is_unknown(node: Node) -> bool:
    """Whether it is a custom op, which says nothing of its work."""
    op = node.target
    if not isinstance(op, private.OpOverload) or op.namespace in _KNOWN:
        return False
    return not (_has_formula(op) or op._can_decompose() or "multiply_adds" in node.meta)


def _as_a_product(node: Node, shape: Shape) -> int:
    """A guess, if an operand has the shape of a matrix between the first one and the result."""
    tensors = [x for x in (*node.all_input_nodes, node) if torch.is_tensor(value_of(x))]
    shapes = [shape(x) for x in tensors if value_of(x).ndim > 1]
    if len(shapes) < 3 or not torch.is_tensor(value_of(node)):
        return 0
    first, *weights, result = shapes
    fitting = [w for w in weights if sorted(w[-2:]) == sorted((first[-1], result[-1]))]
    return math.prod(result) * first[-1] * len(fitting)


def _example(shape: Shape, node: Node) -> Runtime:
    value = value_of(node)
    if isinstance(value, torch.Tensor):
        return torch.empty(shape(node), dtype=value.dtype, device="meta")
    return (value.node.hint or 1) if isinstance(value, torch.SymInt | torch.SymFloat) else value


def _higher_order(node: Node, shape: Shape, inner: Callable[[Node, Shape], int]) -> int:
    """A `cond` counts as its costlier branch, and a `while_loop` as one round."""
    name = getattr(node.target, "__name__", "")
    counts = [sum(inner(x, shape) for x in body.graph.nodes) for body in bodies_of(node)]
    if name == "cond":
        return max(counts)
    if name == "flex_attention":
        query, key, value = map(shape, node.args[:3])
        return math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
    steps = {"map_impl": 1, "associative_scan": 1, "scan": 2}.get(name)
    return sum(counts) * (shape(nodes_in(node.args[steps])[0])[0] if steps else 1)
