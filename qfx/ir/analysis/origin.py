"""Where a node came from in the user's model, in the user's own names."""

import difflib
import fnmatch
from collections.abc import Iterable

from torch import nn
from torch.fx import GraphModule, Node

from qfx.errors import Error
from qfx.ir.edit import stack_of
from qfx.ir.roles import PRODUCTS, role_of
from qfx.ir.state import State

Pattern = str | type[nn.Module]


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def classes_of(model: nn.Module) -> dict[str, tuple[str, ...]]:
    """What a graph keeps in `State.modules`."""
    return {
        path: tuple(map(class_name, type(module).__mro__[:-1]))
        for path, module in model.named_modules(remove_duplicate=False)
    }


def modules_of(node: Node) -> list[tuple[str, str]]:
    """The path and class of each module that the node is in, outermost first."""
    return list(node.meta.get("nn_module_stack", {}).values())


def op_name(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target)).split(".")[0]


def name_of(node: Node) -> str:
    """The innermost module's path, or the node's own name for a call in the top `forward`."""
    return next((path for path, _ in reversed(modules_of(node)) if path), node.name)


def describe(node: Node) -> str:
    if node.op == "placeholder":
        return f"the input {node.name!r}"
    if node.op == "get_attr":
        return f"the tensor {node.target!r}"
    return f"{name_of(node)!r} ({op_name(node)})"


def complete(graph: GraphModule) -> None:
    """Put each node that a pass made with plain `torch.fx` in the module of the one it replaces.

    A node that is erased passes that on at once, also when a pass runs outside a pipeline.
    """
    if _bequeath not in graph._erase_node_hooks:
        graph._register_erase_node_hook(_bequeath)
    orphans = [node for node in graph.graph.nodes if is_orphan(node)]
    for node in reversed(graph.graph.nodes) if orphans else ():
        if not node.users:
            _bequeath(node)
    for node in filter(is_orphan, orphans):
        node.meta["nn_module_stack"] = {}
        name_by_weight(node)


def name_by_weight(node: Node) -> None:
    """Put a node in the module that owns the first weight it reads, if there is one."""
    modules = State(owning).modules if (owning := node.graph.owning_module) else {}
    owners = (str(x.target).rpartition(".")[0] for x in node.all_input_nodes if x.op == "get_attr")
    if owner := next((path for path in owners if path and modules.get(path)), None):
        stack = node.meta.get("nn_module_stack", {})
        node.meta["nn_module_stack"] = {**stack, owner: (owner, modules[owner][0])}


def is_orphan(node: Node) -> bool:
    return node.op == "call_function" and "nn_module_stack" not in node.meta


def _bequeath(old: Node) -> None:
    """The heirs are the new nodes beside it, or else those that read what it read."""
    if old.op != "call_function" or is_orphan(old):
        return
    heirs = _beside(old, "prev") or _beside(old, "next")
    dying = [old]  # And what it alone reads, which a fusion replaces together with it.
    for node in dying:
        dying += [x for x in node.all_input_nodes if x.op == "call_function" and len(x.users) == 1]
    if not heirs:
        inputs = [x for node in dying for x in node.all_input_nodes]
        heirs = [user for x in inputs for user in x.users if is_orphan(user) and user not in dying]
    layers = [node for node in dying if role_of(node) in (*PRODUCTS, "attention")]
    for heir in heirs:
        alike = [node for node in dying if role_of(node) and role_of(node) == role_of(heir)]
        heir.meta["nn_module_stack"] = stack_of([*alike, *layers, old][0])


def _beside(old: Node, side: str) -> list[Node]:
    found, node = [], getattr(old, side)
    while node.op == "get_attr" or (is_orphan(node) and node not in old.all_input_nodes):
        found += [node] * is_orphan(node)
        node = getattr(node, side)
    return found


def select(
    graph: GraphModule, patterns: Iterable[Pattern], option: str = "exclude"
) -> dict[Node, str]:
    """The nodes that names, globs or module types cover, each with the pattern that does."""
    calls = [node for node in graph.graph.nodes if node.op == "call_function"]
    known: dict[str, tuple[str, ...]] = {p: (cls,) for n in calls for p, cls in modules_of(n)}
    known |= {node.name: () for node in calls if _in_top(node) and node.name not in known}
    known |= State(graph).modules
    chosen: dict[str, str] = {}
    for pattern in patterns:
        label = pattern if isinstance(pattern, str) else getattr(pattern, "__name__", "")
        chosen |= dict.fromkeys(_matches(pattern, known, option), label)
    return {
        node: chosen[path]
        for node in calls
        for path in [*(path for path, _ in modules_of(node)), *[node.name] * _in_top(node)]
        for path in _with_parents(path)
        if path in chosen
    }


def _in_top(node: Node) -> bool:
    return not any(path and cls for path, cls in modules_of(node))


def _with_parents(path: str) -> list[str]:
    # A ModuleList is never called, so it is in no node's stack, yet it covers its children.
    parts = path.split(".")
    return [".".join(parts[: i + 1]) for i in range(len(parts))]


def _matches(pattern: Pattern, known: dict[str, tuple[str, ...]], option: str) -> list[str]:
    if isinstance(pattern, str):
        found = [path for path in known if path == pattern or fnmatch.fnmatchcase(path, pattern)]
        near = difflib.get_close_matches(pattern, known) if not found else []
        hint = f"Did you mean {' or '.join(map(repr, near))}? " if near else ""
    elif isinstance(pattern, type) and issubclass(pattern, nn.Module):
        found, hint = [path for path, bases in known.items() if class_name(pattern) in bases], ""
    else:
        raise Error(f"`{option}` takes module names, globs and module types, not {pattern!r}.")
    if not found:
        raise Error(
            f"The `{option}` pattern {pattern!r} matches nothing in the model. {hint}"
            "Use a name from `model.named_modules()`, a glob over those, or a module type."
        )
    return found
