"""Reading a `.pt2` file from `torch.export.save`.

`torch.export.load` unpickles parts of the archive and evaluates its size expressions. This reads
the graph's JSON and the raw weights instead, under the rules of a `.qfx` file: known ops only,
and no name from the file in the generated code.
"""

import collections
import dataclasses
import functools
import json
import math
import re
import zipfile
from collections.abc import Iterator
from operator import getitem
from pathlib import Path

import torch
from torch import nn
from torch.fx import Graph, Node
from torch.fx.node import Argument

from qfx.capturing.constraints import constrained
from qfx.errors import Error, summary
from qfx.formats import codec, limits
from qfx.formats.atomic import check_exists
from qfx.formats.codec import Json
from qfx.ir import private
from qfx.ir.calls import conditions
from qfx.ir.calls.signature import Input, Signature, SignatureCodeGen
from qfx.ir.calls.tree import Tree
from qfx.ir.edit import store
from qfx.ir.module import Module

_ENUMS = {
    "as_scalar_type": private.pt2_enums("DTYPE"),
    "as_layout": private.pt2_enums("LAYOUT"),
    "as_memory_format": private.pt2_enums("MEMORY_FORMAT"),
}
_CONTAINERS = {
    f"{c.__module__}.{c.__name__}": c for c in (tuple, list, dict, collections.OrderedDict)
}
_KEYWORD = 2  # An argument's "kind".
_PLAIN = ("as_int", "as_ints", "as_bool", "as_bools", "as_string")


def read_pt2(path: Path, *, flat: bool = True) -> Module:
    """The exported graph, on the CPU.

    If `flat`, it takes only tensors, and returns one, or a tuple if there are several. If not, it
    has the program's own arguments and results.
    """
    check_exists(path)
    try:
        if path.stat().st_size > limits.MAX_FILE_BYTES:
            raise limits.PastLimit(limits.BYTES)
        with zipfile.ZipFile(path) as archive:
            members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
            texts = [info.file_size for name, info in members.items() if name.endswith(".json")]
            total = sum(info.file_size for info in members.values())
            if total > limits.MAX_FILE_BYTES or max(texts, default=0) > limits.MAX_HEADER_BYTES:
                raise limits.PastLimit(limits.BYTES)
            return _Reader(archive, members, flat).module
    except limits.PastLimit as error:
        raise Error(f"{path} is {error}. If it is a real model, export it in parts.") from None
    except Exception as error:  # Whatever a damaged archive trips over, it is the file's fault.
        reason = error if isinstance(error, Error | ValueError) else summary(error)
        raise Error(
            f"Cannot read {path} as an exported program: {reason}. Save it again with "
            "`torch.export.save`, or pass the model as module:callable."
        ) from error


class _Reader:
    def __init__(
        self, archive: zipfile.ZipFile, members: dict[str, zipfile.ZipInfo], flat: bool
    ) -> None:
        # Any number of tensors may be views of one member.
        self.read = functools.cache(lambda name: bytearray(archive.read(members[name])))
        self.module = Module(nn.Module(), Graph())
        self.graph, self.nodes = self.module.graph, dict[str, Node]()
        document = codec.parse(self.read("models/model.json"))
        program = document["graph_module"]
        body, specs = program["graph"], program["signature"]
        count = sum(max(len(x["outputs"]), 1) for x in body["nodes"]) + len(specs["input_specs"])
        limits.check_nodes(count)
        limits.check_items(len(body["outputs"]))
        inputs = self._inputs(specs["input_specs"], body["tensor_values"])
        for entry in body["nodes"]:
            self._call(entry)
        if any("user_output" not in spec for spec in specs["output_specs"]):
            raise ValueError("the model changes its inputs or its buffers")
        outputs = [x for x in map(self._argument, body["outputs"]) if isinstance(x, Node)]
        self.graph.output(outputs)
        leaf, names = Tree("leaf"), tuple(x.name for x in inputs)
        several = Tree("tuple", tuple, tuple(range(len(outputs))), (leaf,) * len(outputs))
        result = leaf if len(outputs) == 1 else several
        signature = Signature(names, {}, dict.fromkeys(names, leaf), inputs, (), result)
        signature = signature if flat else self._signature(program, inputs)
        signature = _with_constraints(signature, inputs, document)
        self.graph.set_codegen(SignatureCodeGen(signature))
        self.module.recompile()
        limits.infer_shapes(self.module)

    def _signature(self, program: Json, inputs: tuple[Input, ...]) -> Signature:
        call = program["module_call_graph"][0]["signature"]
        fields = program.get("treespec_namedtuple_fields", {})
        given = (
            Tree("leaf") if kind == "user_input" else Tree("constant", self._argument(x["value"]))
            for spec in program["signature"]["input_specs"]
            for kind, x in spec.items()
            if kind in ("user_input", "constant_input")
        )
        results = (
            Tree("leaf") if isinstance(x, Node) else Tree("constant", x)
            for x in map(self._argument, program["graph"]["outputs"])
        )
        args, kwargs = _tree(call["in_spec"], given, fields).children
        positional = tuple(map(str, call["forward_arg_names"][: len(args.children)]))
        names = (*positional, *map(str, kwargs.keys))
        arguments = dict(zip(names, args.children + kwargs.children, strict=True))
        paths = [path for name, tree in arguments.items() for path in tree.paths(name)]
        inputs = tuple(dataclasses.replace(x, name=p) for x, p in zip(inputs, paths, strict=True))
        return Signature(names, {}, arguments, inputs, (), _tree(call["out_spec"], results, fields))

    def _inputs(self, specs: list[Json], values: Json) -> tuple[Input, ...]:
        payloads = {
            name: (folder, payload)
            for folder in ("weights", "constants")
            for config in [codec.parse(self.read(f"data/{folder}/model_{folder}_config.json"))]
            for name, payload in config["config"].items()
        }
        inputs: list[Input] = []
        for kind, spec in sorted(
            (next(iter(s.items())) for s in specs), key=lambda s: s[0] != "user_input"
        ):
            if kind in ("parameter", "buffer", "tensor_constant"):
                tensor = self._tensor(*payloads[spec[f"{kind}_name"]])
                target = store(self.module, f"tensor_{len(self.nodes)}", tensor)
                self.nodes[spec["arg"]["name"]] = self.graph.create_node("get_attr", target)
            elif kind == "user_input" and "as_tensor" in spec["arg"]:
                name = spec["arg"]["as_tensor"]["name"]
                self.nodes[name] = self.graph.placeholder(f"input_{len(inputs)}")
                sizes = values[name]["sizes"]
                dtype = _ENUMS["as_scalar_type"][values[name]["dtype"]]
                free = tuple(axis for axis, size in enumerate(sizes) if "as_expr" in size)
                inputs.append(Input(name, dtype, _numbers(sizes), free))
        return tuple(inputs)

    def _tensor(self, folder: str, payload: Json) -> torch.Tensor:
        if payload["use_pickle"]:
            raise ValueError("it holds pickled objects, which could run code")
        meta, data = payload["tensor_meta"], self.read(f"data/{folder}/{payload['path_name']}")
        dtype, sizes = _ENUMS["as_scalar_type"][meta["dtype"]], _numbers(meta["sizes"])
        if 0 in sizes:
            return torch.empty(sizes, dtype=dtype)
        flat = torch.frombuffer(data, dtype=dtype)
        return flat.as_strided(sizes, _numbers(meta["strides"]), meta["storage_offset"]["as_int"])

    def _call(self, entry: Json) -> None:
        op = codec.op_named(
            re.sub(r"^(torch\.ops\.|_(?=operator\.))", "", entry["target"]), in_place=True
        )
        schema = getattr(op, "_schema", None)
        if len(entry["inputs"]) > max(len(schema.arguments) if schema else 0, 3):
            raise ValueError(f"it gives {op} too many arguments")
        given = [(x, self._argument(x["arg"])) for x in entry["inputs"]]
        args = [value for x, value in given if x.get("kind") != _KEYWORD]
        kwargs = {x["name"]: value for x, value in given if x.get("kind") == _KEYWORD}
        node = codec.add_call(self.graph, op, args, kwargs)
        frames = entry["metadata"].get("nn_module_stack", "").split(";")
        modules = [tuple(frame.split(",")[1:]) for frame in frames if frame.count(",") == 2]
        node.meta["nn_module_stack"] = {path: (path, cls) for path, cls in modules}
        results = [next(iter(result.items())) for result in entry["outputs"]]
        several = len(results) > 1 or (results and results[0][0] == "as_tensors")
        parts = results[0][1] if several and len(results) == 1 else [r for _, r in results]
        limits.check(len(parts), limits.MAX_ITEMS, "results of one op")
        limits.check_nodes(len(self.nodes) + len(parts))
        for index, part in enumerate(parts):
            if isinstance(part, dict):
                made = self.graph.call_function(getitem, (node, index)) if several else node
                self.nodes[part.get("name") or part["as_name"]] = made

    def _argument(self, tagged: Json) -> Argument:
        [(tag, value)] = tagged.items()
        if isinstance(value, list):
            limits.check_items(len(value))
        match tag:
            case "as_none":
                return None
            case "as_tensor" | "as_name":
                return self.nodes[value if tag == "as_name" else value["name"]]
            case "as_tensors":
                return [self.nodes[one["name"]] for one in value]
            case "as_sym_int" | "as_sym_float" | "as_sym_bool" | "as_optional_tensor":
                return self._argument(value)
            case "as_sym_ints" | "as_sym_floats" | "as_sym_bools" | "as_optional_tensors":
                return list(map(self._argument, value))
            case "as_float":
                return float(value)
            case "as_floats":
                return list(map(float, value))
            case "as_device":
                return torch.device("cpu")
        if tag in _ENUMS:
            return _ENUMS[tag][value]
        if tag in _PLAIN and not isinstance(value, dict):
            return value
        raise ValueError(f"it has an argument of the kind {tag!r:.40}, such as control flow has")


def _with_constraints(signature: Signature, inputs: tuple[Input, ...], document: Json) -> Signature:
    values, symbols = document["graph_module"]["graph"]["tensor_values"], {}
    for i, x in enumerate(inputs):
        for axis in x.dynamic:
            text = values[x.name]["sizes"][axis]["as_expr"]["expr_str"]
            symbols[i, axis] = match[1] if (match := re.match(r"Symbol\('(\w+)'", text)) else text
    ranges = {
        name: (x["min_val"] or 0, x["max_val"] or math.inf)
        for name, x in document["range_constraints"].items()
    }
    guards = document.get("guards_code", [])
    limits.check(len(guards), limits.MAX_TERMS, "terms in its conditions on sizes")
    signature = constrained(signature, symbols, ranges, guards)
    limits.check_conditions(signature.conditions)
    if not conditions.hold(signature.conditions, [x.shape for x in inputs]):
        raise ValueError("its own example fails its conditions on sizes")
    return signature


def _tree(text: str, leaves: Iterator[Tree], fields: Json) -> Tree:
    """A serialized `TreeSpec`. PyTorch's own reader would import modules that it names."""

    def read(spec: Json, depth: int) -> Tree:
        limits.check(depth, limits.MAX_DEPTH, "levels of nesting")
        if (name := spec["type"]) is None:
            return next(leaves)
        children = tuple(read(child, depth + 1) for child in spec["children_spec"])
        cls = _CONTAINERS.get(name)
        if cls in (tuple, list):
            return Tree(cls.__name__, cls, tuple(range(len(children))), children)
        if name == "collections.namedtuple":
            return Tree("tuple", None, tuple(fields[spec["context"]]["field_names"]), children)
        keys, kind = json.loads(spec["context"]), "dict"
        if keys and isinstance(keys[0], list):  # A dataclass: its fields, and those that are None.
            keys, kind = keys[0], "object"
        if len(keys) != len(children):
            raise ValueError(f"it takes or returns a {name!r:.80}, whose fields it does not name")
        return Tree(kind, cls, tuple(keys), children)

    return read(json.loads(text)[1], 0)


def _numbers(sizes: list[Json]) -> tuple[int, ...]:
    return tuple(
        int((size["as_expr"]["hint"] if "as_expr" in size else size)["as_int"]) for size in sizes
    )
