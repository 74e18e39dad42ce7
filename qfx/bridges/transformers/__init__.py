"""Capturing a model of transformers, so that its graph still generates and fits pipelines."""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.export import Dim

from qfx.bridges import NOTE
from qfx.bridges.transformers import caches, compiled, defaults, losses, stand_ins
from qfx.bridges.transformers.decoder import KEPT, PAST_MASK, WINDOW_MASK, Decoder, Embedded
from qfx.bridges.transformers.defaults import own_model
from qfx.bridges.transformers.facts import Facts
from qfx.bridges.transformers.model import Model
from qfx.bridges.transformers.seq2seq import Seq2Seq
from qfx.bridges.transformers.stepping import Free, Stepping, axes_of
from qfx.capturing import model as capturing
from qfx.capturing.dynamic_axes import Axes
from qfx.capturing.failure import CaptureError
from qfx.capturing.flat import Flat
from qfx.data.calls import Call
from qfx.engines.padding import is_hidden
from qfx.errors import Error, summary, warn
from qfx.ir.calls.interface import Padding
from qfx.ir.module import Module
from qfx.ir.private import uncompiled
from qfx.ir.state import State
from qfx.ir.types import Anything

compiled.register()
_KINDS = {cls.__name__: cls for cls in (Model, Decoder, Embedded, Seq2Seq)}


def capture(model: Anything, call: Call, axes: Axes) -> Module:
    """Capture for any number of tokens, and with a cache if the model generates."""
    model = uncompiled(model)
    flat = Flat(model, call)
    given = flat.build(flat.example())
    free = {(flat.names[i], axis): dim for (i, axis), dim in axes.items()}
    if isinstance(model, Module):
        return _again(model, given, free)
    tokens = any(name.endswith("input_ids") for name in given)
    for name, x in zip(flat.names, flat.example(), strict=True):
        if x.ndim == 2 and not x.is_floating_point() and tokens:
            free.setdefault((name, 1), Dim.AUTO)
    plain = {name: item for name, item in given.items() if isinstance(item, Tensor)}
    with stand_ins.standing_in(stand_ins.usual(model)):
        if not (kind := _kind(model, given)):
            return _without_cache(model, call, flat, tuple(plain), free)
        try:
            return with_cache(model, kind, plain, free)
        except Error as error:
            cause = str(error).split("\n")[0]
        graph = None if _recurs(model) else _without_cache(model, call, flat, tuple(plain), free)
    if graph is None or 1 not in graph.signature.inputs[flat.names.index(kind.ids)].dynamic:
        remedy = "For plain calls of one length, add `use_cache=False` to the batches"
        raise CaptureError.of("", f"no graph can keep its cache. {cause}", remedy)
    warn(f"The graph keeps no cache, so it generates slowly. {cause}")
    return graph


def restore(graph: Module) -> None:
    """Give a loaded graph its interface."""
    data: Anything = State(graph).notes[NOTE]
    try:
        padding = tuple(Padding(*one) for one in data["padding"])
        interface = _KINDS[data["kind"]](Facts.from_data(data), tuple(data["plain"]), padding)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise Error(f"The file's notes are damaged ({summary(error)}). Save it again.") from error
    graph.change_signature(interface=interface)


def _recurs(model: Anything) -> bool:
    """Without a cache, its loops over tokens would be unrolled."""
    layers = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return getattr(own_model(model), "_is_stateful", False) or "linear_attention" in layers


def _kind(model: Anything, given: Mapping[str, object]) -> type[Decoder] | None:
    """A batch that has a cache of its own, or that turns it off, is captured as it is."""
    if not (model.can_generate() and caches.argument_name(type(own_model(model)))):
        return None
    kind = Seq2Seq if model.config.is_encoder_decoder else Decoder
    known = {kind.ids, kind.mask, kind.positions}
    known |= {model.main_input_name, "attention_mask"} if kind is Seq2Seq else set()
    others = {k: v for k, v in given.items() if k not in known and v is not None}
    simple = all(name in ("use_cache", "return_dict") and x is True for name, x in others.items())
    return kind if simple and kind.ids in given else None


def _without_cache(
    model: Anything,
    call: Call,
    flat: Flat,
    plain: tuple[str, ...],
    free: Free,
) -> Module:
    given: dict[str, Anything] = flat.build(flat.example())
    rules = defaults.found_in(model, given)
    decodes = model.can_generate() and not model.config.is_encoder_decoder
    if decodes and "attention_mask" in plain and "position_ids" in rules.keys() - plain:
        pad, rule = defaults.padding_token(model.config), defaults.RULES[rules["position_ids"]]
        positions = rule(given["input_ids"], given["attention_mask"], 0, pad).contiguous()
        # `generate` passes its own, which differ for a padded row.
        call = Call(call.args, {**call.kwargs, "position_ids": positions})
        flat, free = Flat(model, call), {("position_ids", 1): Dim.AUTO, **free}
    graph = capturing.capture(model, call, axes_of(model, call, free))
    output = graph.signature.result.value
    interface = Model(Facts.of(model, output if isinstance(output, type) else tuple, rules), plain)
    masked = "attention_mask" in plain and not graph.signature.state
    return _finished(
        graph, model, interface, given, flat.example(), [Padding("input_ids", 1)] * masked
    )


def with_cache(
    model: Anything, kind: type[Decoder], given: dict[str, Tensor], free: Free
) -> Module:
    stepping = Stepping(model, kind, given)
    graph, example = stepping.capture(free)
    options = [Padding(kind.ids, 1), Padding(PAST_MASK, 1, before=True), Padding(KEPT, 0)]
    options += [Padding(WINDOW_MASK, 1, before=True)]
    options += [Padding("input_ids", 1)] * (kind is Seq2Seq and "attention_mask" in given)
    return _finished(graph, model, stepping.interface, given, example, options)


def _finished(
    graph: Module,
    model: Anything,
    interface: Model,
    given: Mapping[str, object],
    example: list[Tensor],
    options: list[Padding],
) -> Module:
    def with_the_past(one: Padding) -> list[Padding]:
        """A window holds no more than all the old tokens."""
        return [one, *[Padding(PAST_MASK, 1, before=True)] * (one.input == WINDOW_MASK)]

    padding = tuple(one for one in options if is_hidden(graph, example, with_the_past(one)))
    facts = dataclasses.replace(
        interface.facts, loss=losses.found_in(model, interface.facts.cls, given)
    )
    interface = dataclasses.replace(interface, facts=facts, padding=padding)
    graph.change_signature(interface=interface)
    own = {"kind": type(interface).__name__, "plain": interface.plain}
    data = {**own, "padding": list(map(tuple, padding)), **interface.facts.to_data()}
    State(graph).notes = {**State(graph).notes, NOTE: data}
    State(graph).parameters = _small_tensors(own_model(model))
    return graph


def _small_tensors(model: Anything) -> dict[str, Tensor]:
    """A checkpoint gets the others, such as layers' weights, from the ops that read them."""
    found = model.state_dict()
    most = max(sum(x.numel() for x in found.values()) // 200, 4096)
    return {
        name: x.cpu().clone(memory_format=torch.contiguous_format)
        for name, x in found.items()
        if x.ndim < 2 or (x.numel() <= most and not _is_a_layers(name, x))
    }


def _is_a_layers(name: str, x: Tensor) -> bool:
    """A depthwise Conv1d's weight is often read outside its module."""
    return name.endswith((".weight", "_proj")) and not (x.ndim == 3 and x.shape[1] == 1)


def _again(model: Module, given: dict[str, object], free: Free) -> Module:
    """A graph is captured without its interface, on the inputs that it would be given."""
    signature = model.signature
    tensors = signature.flatten((), given)
    bare = model.sharing_weights()
    bare.change_signature(interface=None)
    remaining = (
        torch.ones(x.shape, dtype=x.dtype, device=tensor.device)
        if signature.supplies_state
        else tensor
        for x, tensor in zip(signature.inputs, tensors, strict=True)
    )
    call = Call((), {name: tree.build(remaining) for name, tree in signature.arguments.items()})
    dynamic = {(x.name, axis): Dim.AUTO for x in signature.inputs for axis in x.dynamic}
    graph = capturing.capture(bare, call, axes_of(bare, call, {**dynamic, **free}), batch=False)
    graph.change_signature(interface=signature.interface)
    State(graph).notes = {NOTE: State(model).notes[NOTE]}
    State(graph).parameters = State(model).parameters
    return graph
