"""An encoder-decoder: one graph to calibrate and to save, which `generate` runs in three stages.

the encoder  →  what the decoder computes from that alone  →  the rest, once for each token
"""

import dataclasses
import functools
import threading
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.fx import Node
from transformers import DynamicCache, DynamicLayer, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from qfx.bridges.transformers import caches
from qfx.bridges.transformers.decoder import Decoder
from qfx.bridges.transformers.model import Model, graph_of
from qfx.engines import Lowered
from qfx.errors import Error
from qfx.ir.analysis.shapes import complete
from qfx.ir.calls import stages
from qfx.ir.calls.signature import Signature
from qfx.ir.edit import add_call, arguments, reachable, readers, results_of, value_of
from qfx.ir.module import Module
from qfx.ir.roles import role_of
from qfx.ir.types import Anything, Function

_HIDDEN, _CROSS, _FIXED, _MASK = "encoder_last_hidden_state", "cross", "fixed", "attention_mask"
_lock = threading.Lock()


@dataclasses.dataclass(frozen=True, eq=False)
class Seq2Seq(Decoder):
    """The keys and values of cross-attention are results of the graph, and no part of its state."""

    ids: ClassVar[str] = "decoder_input_ids"
    mask: ClassVar[str] = "decoder_attention_mask"
    positions: ClassVar[str] = "decoder_position_ids"

    def wrap(self, own: Anything) -> object:
        cross = DynamicCache()
        cross.layer_class_to_replicate = _FilledOnce
        return EncoderDecoderCache(own, cross)

    def fields(self, output: Mapping[str, Anything]) -> dict[str, object]:
        cross = caches.tensors_of(output[self.cache_name].cross_attention_cache)
        return {**super().fields(output), _CROSS: cross}

    def arguments(self, given: dict[str, Anything], signature: Signature) -> dict[str, object]:
        if given.get("encoder_outputs") is not None:
            raise Error("Only `generate` takes `encoder_outputs`. Pass the encoder's inputs.")
        return Model.arguments(self, super().arguments(given, signature), signature)

    def with_cache(self, own: Mapping[str, Anything], theirs: Anything) -> dict[str, object]:
        fields = super().with_cache(own, theirs)
        if (cross := fields.pop(_CROSS, None)) and theirs is not None:
            _fill(theirs, cross)
        return fields

    def generator(self, module: nn.Module) -> Function:
        def generate(*args: object, **kwargs: object) -> object:
            run = self._stages(module, bool(kwargs.get("return_token_timestamps")))
            shell = self.shell(module, run.decode, self.parameters - {"inputs_embeds"})
            shell.get_encoder = lambda *_: run
            return shell.generate(*args, **kwargs)

        return generate

    def _stages(self, module: nn.Module, aligns: bool) -> "_Stages":
        if not isinstance(module, Lowered):  # A graph may be edited or moved between calls.
            return _Stages(self, module, aligns)
        with _lock:
            made = vars(module).setdefault("_stages", {})
            return made.get(aligns) or made.setdefault(aligns, _Stages(self, module, aligns))


class _FilledOnce(DynamicLayer):
    """The library's layer would leave a concatenation with an empty tensor in the graph."""

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: object, **__: object
    ) -> Anything:
        self.keys, self.values, self.is_initialized = key_states, value_states, True
        return key_states, value_states


def _fill(theirs: Anything, cross: Anything) -> None:
    theirs.cross_attention_cache = caches.holding(cross)
    theirs.is_updated = dict.fromkeys(range(len(cross) // 2), True)


def _attention_over(hidden: Node, ids: Node, graph: Module) -> tuple[Node, ...]:
    """The weights with which each layer of the decoder reads the encoder's positions."""
    aten, length, found = torch.ops.aten, str(value_of(hidden).shape[1]), []
    for node in sorted(reachable([ids], readers)):
        if role_of(node) == "softmax" and str(value_of(node).shape[-1]) == length:
            found.append(node)
        elif role_of(node) == "attention" and str(value_of(node.args[1]).shape[-2]) == length:
            given, call = arguments(node), functools.partial(add_call, node)
            if given["attn_mask"] is not None:
                raise Error("Timestamps need an encoder without a mask. Quantize without one.")
            scale = given["scale"] or value_of(given["key"]).shape[-1] ** -0.5
            key = call(aten.transpose.int, given["key"], -2, -1)
            scores = call(aten.mul.Tensor, call(aten.matmul.default, given["query"], key), scale)
            found.append(call(aten.softmax.int, scores, -1))
    complete(graph)
    return tuple(found)


class _Stages(nn.Module):
    """Its `forward` is the encoder. The stages share the graph's weights.

    If it `aligns`, the decoder also gives the weights of its cross-attention, for timestamps.
    """

    def __init__(self, interface: Seq2Seq, module: nn.Module, aligns: bool) -> None:
        super().__init__()
        graph, self._interface, self._aligns = graph_of(module), interface, aligns
        graph = graph.sharing_weights() if aligns else graph
        signature = graph.signature
        results = signature.result.build(iter(results_of(graph)))
        hidden, placeholders = results[_HIDDEN], graph.graph.find_nodes(op="placeholder")
        inputs = {x.name: node for x, node in zip(signature.inputs, placeholders, strict=True)}
        own = {k: inputs[k] for k in interface.plain if not k.startswith("decoder_")}
        own = {k: node for k, node in own.items() if node.users}
        wanted = {"logits": results["logits"]}
        if aligns:
            wanted["cross_attentions"] = _attention_over(hidden, inputs[interface.ids], graph)
        fixed = stages.frontier(graph, hidden)
        rest = {
            k: node
            for k, node in inputs.items()
            if k in signature.arguments and k not in {*own, _MASK}
        }
        rest |= {_MASK: own[_MASK]} if _MASK in own else {}
        state = [(placeholders[i], results_of(graph)[j]) for i, j in signature.state]
        graphs = [
            stages.extract(graph, own, hidden),
            stages.extract(graph, {_HIDDEN: hidden}, [fixed, results[_CROSS]]),
            stages.extract(graph, {**rest, _FIXED: fixed}, wanted, state),
        ]
        padding = [[p for p in interface.padding if p.input in names] for names in (own, rest)]
        encoder = dataclasses.replace(interface.facts, output=None)
        graphs[0].change_signature(interface=Model(encoder, tuple(own), tuple(padding[0])))
        graphs[2].change_signature(
            interface=dataclasses.replace(interface, padding=tuple(padding[1]))
        )
        ready = [module.like(x) if isinstance(module, Lowered) else x for x in graphs]
        self._encoder, self._cross, self._decoder = ready
        self._own, self._masked = {*own}, _MASK in own

    def forward(self, **kwargs: Anything) -> BaseModelOutput:
        if not self._masked and self._interface.facts.cls.main_input_name != "input_ids":
            kwargs.pop(_MASK, None)  # The graph's batches had none, and neither has its encoder.
        for name in ("return_dict", *["output_attentions"] * self._aligns):
            kwargs.pop(name, None)
        return BaseModelOutput(last_hidden_state=self._encoder(**kwargs))

    def decode(self, **given: Anything) -> object:
        own = {name: given.pop(name) for name in (*self._own, _MASK) if name in given}
        encoded = given.pop("encoder_outputs", None) or self(**own)
        hidden: Tensor = encoded[0]
        theirs = given.get(self._interface.cache_name)
        known = getattr(theirs, "qfx_fixed", None)
        if known is None or known[0] is not hidden:
            known = hidden, *self._cross(**{_HIDDEN: hidden})
            if theirs is not None:
                theirs.qfx_fixed = known
                _fill(theirs, known[2])
        if self._masked:
            mask = own.get(_MASK)
            given[_MASK] = hidden.new_ones(hidden.shape[:2]).long() if mask is None else mask
        given |= {"output_attentions": False} if self._aligns else {}
        output = self._decoder(**given | {_FIXED: known[1], "return_dict": True})
        if self._aligns:
            output["decoder_attentions"] = ()
        output[_HIDDEN] = hidden
        return output
