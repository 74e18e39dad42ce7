"""Writing `.pt2` files, which PyTorch loads without qfx."""

import collections
import dataclasses
import io
from pathlib import Path
from typing import ClassVar

import torch
from torch.export import Dim

from qfx.capturing.failure import quiet
from qfx.errors import Error, summary
from qfx.ir.calls.signature import SignatureCodeGen
from qfx.ir.calls.tree import Tree
from qfx.ir.module import Module
from qfx.ir.numbers.blocks import KERNELS

_SIMPLE = (type(None), bool, int, float, str)


@dataclasses.dataclass(frozen=True)
class ProgramFile:
    """The exporter of `.pt2` files. It has no options."""

    name: ClassVar[str] = "A .pt2 file"
    dynamic: ClassVar[bool] = True

    def builder(self) -> None:
        """There is none, since a program holds any of PyTorch's ops as it is."""

    def write(self, graph: Module, path: Path) -> None:
        signature = graph.signature
        if signature.state:
            raise Error(
                f"The model replaces {signature.inputs[signature.state[0][0]].name} in its "
                "argument, which a .pt2 file cannot. Return the new value, or use `qfx.save`."
            )
        arguments = {name: _plain(tree) for name, tree in signature.arguments.items()}
        plain = dataclasses.replace(signature, arguments=arguments, result=_plain(signature.result))
        for node in graph.graph.nodes:  # The reader does not have qfx's own ops.
            node.target = KERNELS.get(node.target, node.target)
        graph.graph.set_codegen(SignatureCodeGen(plain))
        graph = Module(graph, graph.graph)  # With generated code.
        tensors, dynamic = [], torch.export.ShapesCollection()
        for x in signature.inputs:
            # PyTorch takes a size of 1 for a fixed one.
            shape = [max(n, 2) if axis in x.dynamic else n for axis, n in enumerate(x.shape)]
            tensors.append(torch.zeros(shape, dtype=x.dtype, device="cpu"))
            dynamic[tensors[-1]] = dict.fromkeys(x.dynamic, Dim.AUTO)
        leaves, args = iter(tensors), []
        kwargs = {name: tree.build(leaves) for name, tree in arguments.items()}
        for name in signature.positional:
            if name not in kwargs:
                break
            args.append(kwargs.pop(name))
        try:
            with quiet():
                program = torch.export.export(
                    graph, tuple(args), kwargs, dynamic_shapes=dynamic, strict=False
                )
                # PyTorch's writer aborts the process if a write fails.
                torch.export.save(program, archive := io.BytesIO())
        except Exception as error:  # Export and its serializer refuse in many ways.
            raise Error(
                f"PyTorch cannot write this graph as a program: {summary(error)} Use `qfx.save`."
            ) from error
        path.write_bytes(archive.getbuffer())


def _plain(tree: Tree) -> Tree:
    """The structure in tuples, lists and dicts, since the reader may lack any other class."""
    if tree.kind in ("leaf", "constant"):
        return tree
    children = tuple(map(_plain, tree.children))
    if tree.kind in ("tuple", "list"):
        return Tree(tree.kind, None, tuple(range(len(children))), children)
    cls = tree.value if tree.value is collections.OrderedDict else dict
    # Such as the dtype that a cache keeps, for which a program has no type.
    odd = [x.kind == "constant" and not isinstance(x.value, _SIMPLE) for x in children]
    kept = {key: x for key, x, drop in zip(tree.keys, children, odd, strict=True) if not drop}
    return Tree("dict", cls, tuple(kept), tuple(kept.values()))
