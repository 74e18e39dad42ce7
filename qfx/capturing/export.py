"""One run of `torch.export`, and the signature of the graph that it gives."""

import contextlib

import torch
from torch.export import ExportedProgram

from qfx.capturing import autocast, exported_program, tracing
from qfx.capturing.dynamic_axes import Axes
from qfx.capturing.eval_mode import evaluating
from qfx.capturing.failure import LIBRARIES, CaptureError, explain, quiet, where
from qfx.capturing.flat import Flat, LostWrite
from qfx.data.calls import Parameters
from qfx.errors import Error, summary
from qfx.ir.module import Module
from qfx.ir.mutation import remove_local_mutation
from qfx.ir.origin import classes_of
from qfx.ir.signature import Input, Signature, SignatureCodeGen
from qfx.ir.state import State

_SIMPLE = (type(None), bool, int, float, str)


def export(flat: Flat, axes: Axes) -> Module:
    # PyTorch takes a size of 1 for a fixed one, so repeat the example along such axes.
    tensors = [x.clone(memory_format=torch.contiguous_format) for x in flat.example()]
    for i, axis in axes:
        if tensors[i].shape[axis] == 1:
            tensors[i] = tensors[i].repeat_interleave(2, axis)
    program = _trace(flat, tensors, axes)
    run = flat.runs()[-1]
    tracing.restore(program.graph)
    graph = exported_program.to_module(program, flat.names)
    if any(run.autocasts):
        autocast.match_results(graph, flat.eagerly(flat.example()))
    dynamic, assumed = exported_program.input_sizes(program, LIBRARIES)
    inputs = tuple(
        Input(name, x.dtype, tuple(a if i in free else b for i, (a, b) in enumerate(sizes)), free)
        for name, x, traced, free in zip(flat.names, flat.example(), tensors, dynamic, strict=True)
        for sizes in [zip(x.shape, traced.shape, strict=True)]
    )
    earlier = flat.model.signature if isinstance(flat.model, Module) else None
    if earlier and [x.name for x in earlier.inputs] == flat.names:
        assumed = tuple(dict.fromkeys([*earlier.conditions, *assumed]))
    defaults = Parameters.of(flat.model).defaults
    defaults = {name: value for name, value in defaults.items() if isinstance(value, _SIMPLE)}
    own_dtypes = bool(run.autocasts or (earlier and earlier.own_dtypes))
    arguments = (flat.positional, defaults, flat.arguments, inputs)
    signature = Signature(*arguments, assumed, run.result, run.state, own_dtypes)
    graph.graph.set_codegen(SignatureCodeGen(signature))
    known = State(flat.model).modules if isinstance(flat.model, torch.fx.GraphModule) else {}
    State(graph).modules = known or classes_of(flat.model)
    graph.recompile()
    return graph.eval()


def _trace(flat: Flat, tensors: list[torch.Tensor], axes: Axes) -> ExportedProgram:
    dims = [{axis: d for (i, axis), d in axes.items() if i == at} for at in range(len(tensors))]
    try:
        with quiet():
            with evaluating(flat), tracing.Tracing():
                program = torch.export.export(
                    flat, (tensors,), dynamic_shapes=(dims,), strict=False
                )
            autocast.insert_casts(program.graph_module)
            functional = remove_local_mutation(program.graph)
            return program if functional else program.run_decompositions({})
    except LostWrite as write:
        cause = f"{write}, and a graph can only replace the tensors that an argument already has"
        remedy = "Return the new value in place of storing it"
        raise CaptureError.of(where(flat.model), cause, remedy) from None
    except Exception as error:
        try:
            with quiet(), contextlib.suppress(LostWrite):
                flat.eagerly(flat.example())
        except Exception as own:
            given = ", ".join(f"{x.dtype} of shape {tuple(x.shape)}" for x in flat.example()[:8])
            raise Error(
                f"The model itself fails on batch 0 ({given}){where(flat.model, own)}: "
                f"{summary(own)}\nCheck the data's shape and dtype, and that it has a batch axis."
            ) from own
        raise explain(error, flat.model) from error
