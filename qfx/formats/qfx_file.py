"""The `.qfx` file: a safetensors file whose header holds the graph as JSON.

Loading builds the graph from data. Ops come from a fixed set, and every name that reaches the
generated Python code is made here, never read from the file. `docs/files.md` has the format.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import nn
from torch.fx import Graph, Node

from qfx.errors import Error, summary
from qfx.formats import checksum, codec, limits
from qfx.formats.atomic import PathLike, check_exists, replacing
from qfx.formats.limits import MAX_FILE_BYTES, MAX_HEADER_BYTES, PastLimit
from qfx.formats.mapped import MappedFile
from qfx.ir import private
from qfx.ir.analysis.origin import describe, modules_of, name_of
from qfx.ir.calls.signature import Signature, SignatureCodeGen
from qfx.ir.edit import attribute, operand, store
from qfx.ir.module import Module, device_of
from qfx.ir.numbers import qdq
from qfx.ir.numbers.annotations import reason_of, set_reason
from qfx.ir.numbers.reasons import SMOOTHING, Cause, Reason
from qfx.ir.state import State
from qfx.ir.verify import verify

VERSION = 3
_LEAST_MAPPED = 2**16
_UNREAD = ("parameters", "factors")  # The fields of `State` with small tensors that no op reads.


def save(graph: Module, path: PathLike) -> None:
    tensors: dict[str, torch.Tensor] = {}
    with within_limits():
        write(serialize(graph, tensors), tensors, path)


@contextlib.contextmanager
def within_limits() -> Iterator[None]:
    try:
        yield
    except PastLimit as error:
        raise Error(f"This graph is {error}. Save it in parts.") from None


def write(document: codec.Json, tensors: dict[str, torch.Tensor], path: PathLike) -> None:
    text = json.dumps(document, separators=(",", ":"))
    metadata = {"qfx.version": str(VERSION), "qfx.graph": text, checksum.KEY: checksum.BLANK}
    size = sum(tensor.nbytes for tensor in tensors.values())
    if len(json.dumps(metadata)) + 200 * len(tensors) > MAX_HEADER_BYTES or size > MAX_FILE_BYTES:
        raise PastLimit(limits.BYTES)
    with replacing(path) as draft:
        try:
            safetensors.torch.save_file(tensors, draft, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
        checksum.seal(draft)


def serialize(graph: Module, tensors: dict[str, torch.Tensor]) -> codec.Json:
    """A graph as JSON. Its tensors are added to `tensors`."""
    limits.check_values(graph)
    limits.check_conditions(graph.signature.conditions)
    index = {node: i for i, node in enumerate(graph.graph.nodes)}
    keys: dict[object, str] = {}
    stacks: dict[object, int] = {}
    entries = []
    for node in index:
        entry: dict[str, object] = {"kind": node.op}
        if node.op == "get_attr" and isinstance(tensor := attribute(graph, node), torch.Tensor):
            entry["tensor"] = key = keys.setdefault(node.target, str(len(tensors)))
            tensors[key] = tensor.detach().cpu().contiguous()
        elif node.op == "call_function" and (name := codec.op_name(node.target)):
            modules = modules_of(node) if name_of(node) != node.name else [(node.name, "")]
            first = stacks.setdefault(tuple(modules), index[node])
            entry |= {"op": name, "modules": modules if first == index[node] else first}
            if reason := reason_of(node):
                entry |= {"float_reason": reason.message, "cause": reason.cause}
        elif node.op == "call_module":
            raise Error("This graph still has observers. Save what `qfx.convert` makes of it.")
        elif node.op not in ("placeholder", "output"):
            raise Error(
                f"{describe(node)} cannot be saved, as a .qfx file holds only PyTorch's own ops "
                "and no control flow. Use `torch.export.save` for this graph."
            )
        entry["args"] = codec.encode([list(node.args), dict(node.kwargs)], index)
        entries.append(entry)
    state, interface = State(graph), graph.signature.interface
    notes = interface.noted(state.notes) if interface else state.notes
    facts = [graph.signature, state.target, state.modules, notes]
    document = {"nodes": entries, "facts": codec.encode(facts, {})}
    for field in _UNREAD:
        if (named := getattr(state, field)) is not None:
            document[field] = places = {name: str(i) for i, name in enumerate(named, len(tensors))}
            tensors |= {places[name]: x.clone() for name, x in named.items()}
    return document


@contextlib.contextmanager
def opened(
    path: PathLike,
) -> Iterator[tuple[codec.Json, dict[str, torch.Tensor], Callable[[codec.Json], Module]]]:
    """Yield a file's JSON, its tensors, and a function that builds a graph from its JSON.

    Whatever the block raises is reported as damage to the file.
    """

    def build(document: codec.Json) -> Module:
        module = _build(document, tensors)
        if mapped := list(filter(_stays_mapped, tensors.values())):
            State(module).file = MappedFile(Path(path), mapped)
        if first:
            checksum.check_version_1_operands(module)
        return module

    try:
        metadata, tensors = _read(Path(path))
        try:
            if first := metadata["qfx.version"] == "1":
                checksum.check_version_1(metadata, tensors)
            else:
                checksum.check(Path(path))
            yield codec.parse(metadata["qfx.graph"]), tensors, build
        except PastLimit:
            raise
        except Exception as error:  # Whatever a damaged graph trips over, it is the file's fault.
            reason = error if isinstance(error, Error | ValueError) else summary(error)
            raise Error(f"{path} is damaged: {reason}. Copy it or save it again.") from error
    except PastLimit as error:
        raise Error(f"{path} is {error}. If it is a real model, save it in parts.") from None


def _read(path: Path) -> tuple[dict[str, str], dict[str, torch.Tensor]]:
    foreign = Error(f"{path} is not a qfx file. `qfx.load` opens what `qfx.save` wrote.")
    check_exists(path)
    try:
        with path.open("rb") as file:
            start = file.read(9)
        if start[8:] != b"{":
            raise foreign
        header = int.from_bytes(start[:8], "little")
        if header > MAX_HEADER_BYTES or path.stat().st_size > MAX_FILE_BYTES + header + 8:
            raise PastLimit(limits.BYTES)
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            version = metadata.get("qfx.version", "")
            if not version.isdecimal() or len(version) > 9:
                raise foreign
            if int(version) > VERSION:
                raise Error(
                    f"{path} has format version {version}, newer than this qfx's {VERSION}. "
                    "Upgrade qfx."
                )
            keys = file.offset_keys()
            limits.check_nodes(len(keys))
            tensors = {key: file.get_tensor(key) for key in keys}
            return metadata, {k: x if _stays_mapped(x) else x.clone() for k, x in tensors.items()}
    except (safetensors.SafetensorError, RuntimeError, ValueError, TypeError) as error:
        raise Error(f"{path} is truncated or damaged ({error}). Copy or save it again.") from error
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


def _stays_mapped(x: torch.Tensor) -> bool:
    return x.nbytes >= _LEAST_MAPPED


def _build(document: codec.Json, tensors: dict[str, torch.Tensor]) -> Module:
    limits.check_nodes(len(document["nodes"]))
    module = Module(nn.Module(), Graph())
    graph, nodes, targets = module.graph, list[Node](), dict[str, str]()
    for entry in document["nodes"]:
        args, kwargs = codec.decode(entry["args"], nodes)
        if entry["kind"] == "placeholder":
            node = graph.placeholder(f"input_{len(nodes)}")
        elif entry["kind"] == "get_attr":
            key = entry["tensor"]
            if key not in targets:
                targets[key] = store(module, f"tensor_{len(targets)}", tensors[key])
            node = graph.create_node("get_attr", targets[key])
        elif entry["kind"] == "output":
            node = graph.output(list(args[0]))
        else:
            node = codec.add_call(graph, codec.op_named(entry["op"]), args, kwargs)
            node.meta["nn_module_stack"] = (
                nodes[modules].meta["nn_module_stack"]
                if isinstance(modules := entry["modules"], int)
                else {str(path): (str(path), str(cls)) for path, cls in modules}
            )
            if message := entry.get("float_reason"):
                # Version 1 has no causes. The only one that code needs had this message there.
                cause = Cause.SMOOTHING if message == SMOOTHING.message else Cause.UNSUPPORTED
                set_reason(node, Reason(Cause(entry.get("cause", cause)), str(message)))
        nodes.append(node)
    signature, target, modules, notes = codec.decode(document["facts"], [])
    if not isinstance(signature, Signature):
        raise ValueError("it has no signature")
    limits.check_conditions(signature.conditions)
    state = State(module)
    state.target, state.modules, state.notes = target, modules, notes
    for field in filter(document.__contains__, _UNREAD):
        setattr(state, field, {str(k): tensors[x].clone() for k, x in document[field].items()})
    _keep_scales_in_float32(module)
    graph.set_codegen(SignatureCodeGen(signature))
    graph.lint()
    module.recompile()
    limits.infer_shapes(module, device_of(module))
    verify(module)
    return module.eval()


def _keep_scales_in_float32(module: Module) -> None:
    """`.half()` converts a graph's parameters, so scales are buffers."""
    for node in filter(qdq.is_qdq, module.graph.nodes):
        for name in (str(x.target) for x in node.all_input_nodes if x is not operand(node)):
            if (scale := private.members_of(module)[0].pop(name, None)) is not None:
                module.register_buffer(name, scale.detach())
