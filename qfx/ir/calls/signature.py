"""How a graph of flat tensors takes the model's own arguments and returns its own structure."""

import contextvars
import copy
import dataclasses
import functools
import inspect
from collections.abc import Sequence

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.graph import CodeGen

from qfx.errors import Error
from qfx.ir.calls import conditions
from qfx.ir.calls.cache import Cache
from qfx.ir.calls.conditions import Condition
from qfx.ir.calls.interface import Interface
from qfx.ir.calls.tree import Tree
from qfx.ir.types import Anything, Runtime

_bound = contextvars.ContextVar[tuple[int, tuple[str, ...]]]("bound", default=(0, ()))


@dataclasses.dataclass(frozen=True)
class Input:
    """One tensor that the graph takes. `shape` is the example's; `dynamic` axes take any size."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    dynamic: tuple[int, ...] = ()

    def takes(self, shape: Sequence[int]) -> bool:
        fits = len(shape) == len(self.shape)
        for axis, size in enumerate(self.shape):
            fits = fits and (axis in self.dynamic or shape[axis] == size)
        return fits

    def check(self, x: object) -> None:
        if not isinstance(x, torch.Tensor):
            raise Error(f"The input {self.name} must be a tensor, not {type(x).__name__}.")
        if x.dtype != self.dtype:
            raise Error(
                f"The input {self.name} has dtype {x.dtype}, but the graph takes {self.dtype}. "
                f"Convert it with `.to({self.dtype})`."
            )
        if not self.takes(shape := x.shape):
            sizes = ["any" if i in self.dynamic else str(n) for i, n in enumerate(self.shape)]
            raise Error(
                f"The input {self.name} has shape {tuple(shape)}, but the graph takes "
                f"({', '.join(sizes)}). Reshape it, or name the axes that vary in "
                "`dynamic_shapes=` when you quantize or capture the model."
            )


@dataclasses.dataclass(frozen=True, eq=False)
class Signature:
    """What the model's `forward` takes and returns, as it was captured.

    Attributes:
        positional: The names of the parameters that can be given by position.
        defaults: The parameters' defaults, where they are simple values.
        arguments: The structure of each argument that the example had.
        inputs: The tensors in those arguments, in the order of the graph's placeholders.
        conditions: What the model's code assumed of their sizes.
        result: The structure around the graph's outputs. Any outputs past it are only state.
        state: Pairs of an input and the output that takes its place in the caller's argument,
            such as a cache's keys.
        own_dtypes: Whether the model set autocast itself, so that the caller's must not apply.
        file_names: What an ONNX file called each input, by its name, and each output, by its index.
        interface: What a library's own calls go through. A file has its facts among the notes.
    """

    positional: tuple[str, ...]
    defaults: dict[str, object]
    arguments: dict[str, Tree]
    inputs: tuple[Input, ...]
    conditions: tuple[Condition, ...]
    result: Tree
    state: tuple[tuple[int, int], ...] = ()
    own_dtypes: bool = False
    file_names: dict[str | int, str] = dataclasses.field(default_factory=dict)
    interface: Interface | None = dataclasses.field(default=None, metadata={"saved": False})

    def flatten(self, args: Sequence[object], kwargs: dict[str, object]) -> list[torch.Tensor]:
        """The graph's inputs for a call, once it is certain that the graph is right for them."""
        return self._checked(self.leaves(self._own(args, kwargs)))

    def flatten_holding(
        self, args: Sequence[object], kwargs: dict[str, object]
    ) -> tuple[list[Runtime], Cache | None]:
        """As `flatten`, but what a `Cache` holds is one input, the last. The cache comes too."""
        own = self._own(args, kwargs)
        if not isinstance(cache := own.get(self.cache_name), Cache):
            return self._checked(self.leaves(own)), None
        if cache.in_engine and cache.checked_by is self:
            del own[self.cache_name]
            return self._stateless._checked([*self._stateless.leaves(own), cache.held]), cache
        inputs, cache.checked_by = self._checked(self.leaves(own)), self
        return [*inputs[: -len(self.state)], cache.held], cache

    def with_state(self, others: list[torch.Tensor], cache: Cache, first: bool) -> list[Runtime]:
        """Such inputs for a loop. After its `first` call, only a bound on a size can fail."""
        if first:
            for expected, tensor in zip(self.inputs, others, strict=False):
                expected.check(tensor)
        if first or self._has_bounds:
            self._stateless._checked([*others, cache.held])
        return [*others, cache.held]

    @functools.cached_property
    def _has_bounds(self) -> bool:
        kinds = (
            [part[0] for part in c[1:] if isinstance(part, tuple | list)]
            for c in self.conditions
            if c[0] == "Equality"
        )
        return sum(x == ["size", "size"] for x in kinds) < len(self.conditions)

    @functools.cached_property
    def cache_name(self) -> str:
        """The last argument's name if it is a list of the state and nothing else, or else ""."""
        name, tree = next(reversed(self.arguments.items()), ("", None))
        if tree is None or tree.kind != "list" or any(x.kind != "leaf" for x in tree.children):
            return ""
        count = len(tree.children)
        first = len(self.inputs) - count, len(self.result.paths(""))
        pairs = [(first[0] + i, first[1] + i) for i in range(count)]
        return name if count and list(map(tuple, self.state)) == pairs else ""

    @functools.cached_property
    def _stateless(self) -> "Signature":
        """Of the state, its conditions know only the first tensor's shape."""
        count = len(self.inputs) - len(self.state)
        known = [c for c in self.conditions if all(x[1] <= count for x in conditions.sizes_in(c))]
        arguments = {name: x for name, x in self.arguments.items() if name != self.cache_name}
        return dataclasses.replace(self, arguments=arguments, conditions=tuple(known))

    def _own(self, args: Sequence[object], kwargs: dict[str, object]) -> dict[str, object]:
        given = self.bind(args, kwargs)
        return self.interface.arguments(given, self) if self.interface else given

    def _checked(self, inputs: list[Runtime]) -> list[Runtime]:
        shapes = [x.shape for x in inputs] if self.conditions else []
        for condition in self.conditions:
            if not conditions.evaluate(condition, shapes):
                raise Error(
                    f"The graph holds only where {self.show(condition)}, but the inputs have "
                    f"shapes {list(map(tuple, shapes[:8]))}. Use such shapes, or capture "
                    "the model on these."
                )
        return inputs

    def bind(self, args: Sequence[object], kwargs: dict[str, object]) -> dict[str, object]:
        """A call's arguments by name."""
        if len(args) > len(self.positional):
            raise Error(f"The model takes {list(self.positional)}, but got {len(args)} arguments.")
        given = dict(zip(self.positional, args, strict=False))
        for name, item in kwargs.items():
            if name in given:
                raise Error(f"The argument {name!r} was given twice. Pass it once.")
            given[name] = item
        return given

    def leaves(self, given: dict[str, object]) -> list[torch.Tensor]:
        """The tensors in the graph's own arguments, which this takes out of `given`."""
        tensors: list[torch.Tensor] = []
        for name, tree in self.arguments.items():
            if name not in given and not (name in self.defaults and tree.kind == "constant"):
                raise Error(f"The graph was captured with the argument {name!r}. Pass it.")
            tree.flatten(given.pop(name) if name in given else self.defaults[name], name, tensors)
        for name, item in given.items():
            if name not in self.defaults:
                raise Error(f"The graph was captured without an argument {name!r}. Leave it out.")
            Tree("constant", self.defaults[name]).flatten(item, name, [])
        for expected, tensor in zip(self.inputs, tensors, strict=False):
            expected.check(tensor)
        return tensors

    def unflatten(
        self,
        outputs: Sequence[Runtime],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
        cache: Cache | None = None,
    ) -> Anything:
        """The model's result. The new state goes into the arguments that `flatten` was given."""
        if cache:
            cache.take(outputs)
        elif self.supplies_state:
            cache = Cache(outputs[output] for _, output in self.state)
        elif self.state:
            given = dict(zip(self.positional, args, strict=False)) | (kwargs or {})
            if not given:
                name = self.inputs[self.state[0][0]].name
                raise Error(
                    f"The model writes to {name}, which this module cannot. Call the graph."
                )
            new = {index: outputs[output] for index, output in self.state}
            leaves, seen = map(new.get, range(len(self.inputs))), dict[int, bool]()
            for name, tree in self.arguments.items():
                tree.update(given.get(name), leaves, seen)
        result = self.result.build(iter(outputs))
        if not (self.interface and (args or kwargs)):
            return result
        return self.interface.result(result, cache, self.bind(args, kwargs or {}))

    @property
    def start_empty(self) -> list[int]:
        """The inputs that may have no tokens, as a cache starts."""
        names = self.interface.start_empty if self.interface else ()
        return [i for i, x in enumerate(self.inputs) if x.name in names or i in dict(self.state)]

    @property
    def supplies_state(self) -> bool:
        """Whether the state is an argument that the interface makes, and not the caller's own."""
        return self.interface is not None and self.interface.has_state

    def of_forward(self) -> inspect.Signature | None:
        """The parameters as Python has them, or None if it could not have such names."""
        kind = inspect.Parameter
        kinds = dict.fromkeys(self.positional, kind.POSITIONAL_OR_KEYWORD)
        names = dict.fromkeys([*self.positional, *self.arguments, *self.defaults])
        try:
            # `flatten` says which arguments are needed, so here none is.
            own = [
                kind(name, kinds.get(name, kind.KEYWORD_ONLY), default=self.defaults.get(name))
                for name in names
            ]
            return _Parameters([kind("self", kind.POSITIONAL_ONLY), *own])
        except (ValueError, TypeError, IndexError):
            return None

    def show(self, condition: Condition) -> str:
        return conditions.show(condition, [x.name for x in self.inputs])


class SignatureCodeGen(CodeGen):
    """Generates a `forward` that goes through a `Signature`, so no name of the model's is code."""

    def __init__(self, signature: Signature) -> None:
        super().__init__()
        self.signature = signature

    def additional_globals(self) -> list[tuple[str, object]]:
        return [("qfx_signature", self.signature)]

    def gen_fn_def(self, free_vars: list[str], maybe_return_annotation: str, **_: object) -> str:
        names = ", ".join(variable.split(":")[0].split("#")[0] for variable in free_vars)
        # Dynamo does not notice a new `forward` that it has inlined, but it does a new attribute.
        return (
            "def forward(self, *qfx_args, **qfx_kwargs):\n"
            "    bool(getattr(self, 'qfx_revision', ''))\n"
            f"    [{names}] = qfx_signature.flatten(qfx_args, qfx_kwargs)"
        )

    def generate_output(self, output_args: Runtime, **options: Runtime) -> str:
        outputs = super().generate_output(output_args, **options).removeprefix("return ")
        return f"return qfx_signature.unflatten({outputs}, qfx_args, qfx_kwargs)"

    def process_inputs(self, *args: object) -> list[torch.Tensor]:
        count, names = _bound.get()
        if not torch.compiler.is_exporting() or count + len(names) != len(args):
            return self.signature.flatten(args, {})
        return self.signature.flatten(args[:count], dict(zip(names, args[count:], strict=True)))

    def process_outputs(self, outputs: Sequence[object]) -> object:
        if torch.compiler.is_exporting() and (mode := get_proxy_mode()):
            # The traced nodes inherit our annotations, which `torch.export.save` cannot write.
            for node in mode.tracer.graph.nodes:
                custom = node.meta.pop("custom", {})
                if others := {k: v for k, v in custom.items() if not _is_ours(v)}:
                    node.meta["custom"] = others
        return self.signature.result.build(iter(outputs))

    def __deepcopy__(self, memo: object) -> "SignatureCodeGen":
        interface = copy.deepcopy(self.signature.interface)
        return SignatureCodeGen(dataclasses.replace(self.signature, interface=interface))


def _is_ours(value: object) -> bool:
    return type(value).__module__.startswith("qfx.")


class _Parameters(inspect.Signature):
    """Notes the keywords of each call that is bound to it, as `torch.export` does first.

    Export then runs a GraphModule on an interpreter, and passes on only their values, after the
    positional arguments. Matching those by position would swap two that came in another order.
    """

    def bind(self, /, *args: object, **kwargs: object) -> inspect.BoundArguments:
        _bound.set((len(args), tuple(kwargs)))
        return super().bind(*args, **kwargs)
