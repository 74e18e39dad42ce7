"""Capturing a model of transformers, so that its graph still generates and fits pipelines."""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.export import Dim
from transformers import DynamicLayer, PreTrainedModel

from qfx.bridges import NOTE
from qfx.bridges.transformers import caches, defaults
from qfx.bridges.transformers.decoder import CACHE, KEPT, PAST_MASK, Decoder
from qfx.bridges.transformers.facts import Facts
from qfx.bridges.transformers.model import Model
from qfx.bridges.transformers.seq2seq import Seq2Seq
from qfx.capturing import model as capturing
from qfx.capturing.dynamic_axes import Axes
from qfx.capturing.eval_mode import evaluating
from qfx.capturing.failure import quiet
from qfx.capturing.flat import Flat
from qfx.data.calls import Call
from qfx.engines.padding import is_hidden
from qfx.errors import Error, summary, warn
from qfx.ir.calls.interface import Padding
from qfx.ir.module import Module
from qfx.ir.private import uncompiled
from qfx.ir.state import State
from qfx.ir.types import Anything

_KINDS = {cls.__name__: cls for cls in (Model, Decoder, Seq2Seq)}
_PAST = 3  # Tokens in the example's cache. PyTorch would take 0 or 1 for a fixed size.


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
    plain = tuple(name for name, item in given.items() if isinstance(item, Tensor))
    if kind := _kind(model, given):
        try:
            return _with_cache(model, kind, given, plain, free)
        except Error as error:
            cause = str(error).split("\n")[0]
        graph = _without_cache(model, call, flat, plain, free)
        warn(f"The graph keeps no cache, so it generates slowly. {cause}")
        return graph
    return _without_cache(model, call, flat, plain, free)


def restore(graph: Module) -> None:
    """Give a loaded graph its interface."""
    data: Anything = State(graph).notes[NOTE]
    try:
        padding = tuple(Padding(*one) for one in data["padding"])
        interface = _KINDS[data["kind"]](Facts.from_data(data), tuple(data["plain"]), padding)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise Error(f"The file's notes are damaged ({summary(error)}). Save it again.") from error
    graph.change_signature(interface=interface)


def _kind(model: PreTrainedModel, given: Mapping[str, object]) -> type[Decoder] | None:
    """A batch that has a cache of its own, or that turns it off, is captured as it is."""
    if not (model.can_generate() and caches.argument_name(type(model))):
        return None
    kind = Seq2Seq if model.config.is_encoder_decoder else Decoder
    known = {kind.ids, kind.mask, kind.positions}
    known |= {model.main_input_name, "attention_mask"} if kind is Seq2Seq else set()
    others = {k: v for k, v in given.items() if k not in known and v is not None}
    simple = all(name in ("use_cache", "return_dict") and x is True for name, x in others.items())
    return kind if simple and kind.ids in given else None


def _axes(model: nn.Module, call: Call, free: Mapping[tuple[str, int], object]) -> Axes:
    names = Flat(model, call).names
    return {(names.index(name), axis): dim for (name, axis), dim in free.items() if name in names}


def _without_cache(
    model: PreTrainedModel,
    call: Call,
    flat: Flat,
    plain: tuple[str, ...],
    free: Mapping[tuple[str, int], object],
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
    graph = capturing.capture(model, call, _axes(model, call, free))
    output = graph.signature.result.value
    interface = Model(Facts.of(model, output if isinstance(output, type) else tuple, rules), plain)
    masked = "attention_mask" in plain and not graph.signature.state
    return _finished(graph, interface, flat.example(), [Padding("input_ids", 1)] * masked)


def _with_cache(
    model: PreTrainedModel,
    kind: type[Decoder],
    given: dict[str, Anything],
    plain: tuple[str, ...],
    free: dict[tuple[str, int], object],
) -> Module:
    own = {name: given[name] for name in plain}
    first = own[kind.ids][:, :1]
    try:
        with evaluating(model), quiet(), torch.random.fork_rng(devices=[]):
            start = {k: v for k, v in own.items() if k not in (kind.mask, kind.positions)}
            start[kind.ids] = first.repeat(1, _PAST)
            output = model(**start, use_cache=True, return_dict=True)
    except Exception as error:  # The capture without a cache names the model's own fault.
        raise Error(summary(error)) from error
    prefix = kind.ids.removesuffix("input_ids")
    rules = defaults.found_in(model, own, prefix, caches.argument_name(type(model)))
    rules |= defaults.found_in(model, own) if prefix else {}
    interface = kind(Facts.of(model, type(output), rules), plain)
    if unknown := ({kind.mask, kind.positions} & interface.parameters) - rules.keys():
        raise Error(f"The model makes up {min(unknown)} in a way that qfx does not know.")
    theirs = interface.unwrap(output.get(interface.cache_name))
    layers: Anything = getattr(theirs, "layers", [None])
    if not all(isinstance(x, DynamicLayer) and getattr(x.keys, "ndim", 0) == 4 for x in layers):
        raise Error("The model's cache is not of keys and values alone.")
    # A sliding window may have dropped some.
    cache = [x[:, :, :1].repeat(1, 1, _PAST, 1) for x in caches.tensors_of(theirs)]
    rows, new = own[kind.ids].shape
    own[kind.mask] = own.get(kind.mask, torch.ones_like(own[kind.ids])).to(first.dtype)
    own[PAST_MASK] = first.new_ones(rows, _PAST)
    if kind.positions in interface.parameters:
        own[kind.positions] = torch.arange(new, device=first.device).repeat(rows, 1)
    if KEPT in interface.parameters:
        own[KEPT] = torch.arange(new, device=first.device)
    if (limit := interface.facts.limits.get(kind.ids)) and new + _PAST > limit >= new:
        for name in (kind.ids, kind.mask, kind.positions, KEPT):
            own |= {name: own[name][..., :-_PAST]} if name in own else {}
    call = Call((), {**own, CACHE: cache})
    flat = Flat(model, call, interface.step)
    for name, x in zip(flat.names, flat.example(), strict=True):
        length = 2 if name.startswith(CACHE) else 1 if x.ndim == 2 and name != KEPT else 0
        free = {(name, 0): Dim.AUTO, (name, length): Dim.AUTO, **free}
    graph = capturing.capture(
        model, call, _axes(model, call, free), batch=False, invoke=flat.invoke
    )
    _check_one_token(graph, flat, kind)
    options = [Padding(kind.ids, 1), Padding(PAST_MASK, 1, before=True), Padding(KEPT, 0)]
    options += [Padding("input_ids", 1)] * (kind is Seq2Seq and "attention_mask" in plain)
    return _finished(graph, interface, flat.example(), options)


def _check_one_token(graph: Module, flat: Flat, kind: type[Decoder]) -> None:
    """Export takes each size to be 2 or more, but the first token has no cache and no company."""
    example = dict(zip(flat.names, flat.example(), strict=True))
    for rows, new, old in ((1, 1, 0), (1, 1, _PAST), (2, 1, 1), (1, 2, 0)):
        cut = {name: x[:rows] for name, x in example.items()}
        for name in cut.keys() & {kind.ids, kind.mask, kind.positions}:
            cut[name] = cut[name][:, :new].clamp(min=name == kind.mask)
        cut |= {KEPT: example[KEPT][:1]} if KEPT in cut else {}
        cut[PAST_MASK] = cut[PAST_MASK][:, :old]
        cut |= {name: x[:, :, :old] for name, x in cut.items() if name.startswith(CACHE)}
        if not capturing.agree(graph, flat, list(cut.values())):
            raise Error("The model's code treats one token, or an empty cache, unlike more.")


def _finished(
    graph: Module, interface: Model, example: list[Tensor], options: list[Padding]
) -> Module:
    padding = tuple(one for one in options if is_hidden(graph, example, one))
    interface = dataclasses.replace(interface, padding=padding)
    graph.change_signature(interface=interface)
    own = {"kind": type(interface).__name__, "plain": interface.plain}
    data = {**own, "padding": list(map(tuple, padding)), **interface.facts.to_data()}
    State(graph).notes = {**State(graph).notes, NOTE: data}
    return graph


def _again(
    model: Module, given: dict[str, object], free: Mapping[tuple[str, int], object]
) -> Module:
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
    graph = capturing.capture(bare, call, _axes(bare, call, {**dynamic, **free}), batch=False)
    graph.change_signature(interface=signature.interface)
    State(graph).notes = {NOTE: State(model).notes[NOTE]}
    return graph
