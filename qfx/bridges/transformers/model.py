"""The interface of any model: its config, its output class, and the library's own `generate`."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from qfx.bridges import NOTE
from qfx.bridges.transformers import caches, losses, threads
from qfx.bridges.transformers.defaults import RULES, USUAL, padding_token
from qfx.bridges.transformers.facts import SETTINGS, Facts
from qfx.errors import Error, require
from qfx.ir import private
from qfx.ir.calls.cache import Cache
from qfx.ir.calls.interface import Interface, Padding
from qfx.ir.calls.signature import Signature
from qfx.ir.edit import value_of
from qfx.ir.module import Module, device_of
from qfx.ir.types import Anything, Function

# What the library's callers pass to any model, and what it means to leave each out.
_SWITCHES = ("output_attentions", "output_hidden_states", "use_cache")
_NOT_FOR_A_STEP = (*caches.NAMES, "is_first_iteration", "next_sequence_length")
_MASK = "attention_mask"
_OF_THE_CLASS = "can_generate main_input_name base_model_prefix input_modalities output_modalities"


@dataclasses.dataclass(frozen=True, eq=False)
class Model(Interface):
    """A graph that takes the arguments that it was captured with, and keeps no cache."""

    facts: Facts
    plain: tuple[str, ...]
    padding: tuple[Padding, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.facts.cls.__name__)

    def arguments(self, given: dict[str, Anything], signature: Signature) -> dict[str, object]:
        given = self.without_labels(given, signature)
        captured, ids = signature.arguments, given.get("input_ids")
        own = {
            name: item
            for name, item in given.items()
            if name in captured or not self._says_nothing(name, item, given)
        }
        if isinstance(ids, Tensor) and ids.ndim == 2:
            self.check_length("input_ids", ids.shape[1])
            if (given.get(_MASK) is None) == (_MASK in captured):
                check_not_packed(given.get("position_ids"), _MASK in captured)
            for x in signature.inputs:
                if x.name in USUAL and own.get(x.name) is None:
                    own[x.name] = self.made_up(x.name, ids, own.get(_MASK)).to(x.dtype)
        return own

    def without_labels(
        self, given: dict[str, Anything], signature: Signature
    ) -> dict[str, Anything]:
        """`result` computes the loss, unless the graph was captured with it."""
        if given.get("labels") is None or not self.facts.loss or "labels" in signature.arguments:
            return given
        own = {name: item for name, item in given.items() if name != "labels"}
        if "decoder_input_ids" in signature.arguments and own.get("decoder_input_ids") is None:
            own["decoder_input_ids"] = losses.decoder_inputs(self.facts.config, given["labels"])
        return own

    def made_up(self, name: str, ids: Tensor, mask: Tensor | None, old: int = 0) -> Tensor:
        """What the model would compute for an argument that is left out."""
        if (rule := self.facts.defaults.get(name)) is None:
            raise Error(f"The model makes up {name} in a way that the graph cannot. Pass it.")
        mask = ids.new_ones(ids.shape[0], old + ids.shape[1]) if mask is None else mask
        return RULES[rule](ids, mask, old, padding_token(self.facts.config))

    def _says_nothing(self, name: str, item: object, given: Mapping[str, Anything]) -> bool:
        if name in self.facts.defaults and isinstance(item, Tensor):
            ids = given.get("input_ids", item)
            made = self.made_up(name, ids, item if name == _MASK else given.get(_MASK))
            return made.shape[-1:] == item.shape[-1:] and bool((item == made).all())
        if name == "return_dict":
            return self.facts.output is not None
        return is_empty(item) and (item is not False or name in _SWITCHES)

    def longest(self, name: str) -> int | None:
        return self.facts.limits.get(name)

    def check_length(self, name: str, length: int) -> None:
        limit = self.longest(name)
        if limit is not None and not torch.compiler.is_exporting() and length > limit:
            raise Error(f"The model takes up to {limit} tokens, not {length}. Use fewer.")

    def result(self, own: Anything, cache: Cache | None, given: Mapping[str, Anything]) -> object:
        if self.facts.output is None:
            return own
        if self.facts.loss and given.get("labels") is not None:
            own = {**own, "loss": losses.RULES[self.facts.loss](own["logits"], given["labels"])}
        output = own if isinstance(own, self.facts.output) else self.facts.output(**own)
        return output.to_tuple() if given.get("return_dict") is False else output

    def attribute(self, module: nn.Module, name: str) -> Anything:
        match name:
            case "config" | "generation_config" if getattr(self.facts, name) is not None:
                return getattr(self.facts, name)
            case "name_or_path":
                return self.facts.config.name_or_path
            case "device":
                return device_of(graph_of(module))
            case "dtype":
                values = map(value_of, reversed(graph_of(module).graph.nodes))
                return next(x.dtype for x in values if torch.is_tensor(x) and x.is_floating_point())
            case "generate" if self.facts.cls.can_generate():
                return threads.released_after()(self.generator(module))
            case "save_pretrained":
                return functools.partial(self._save_pretrained, module)
            case "_supports_logits_to_keep" | "_is_stateful":  # Asked of an assistant.
                return getattr(
                    self.shell(module, module, set(graph_of(module).signature.arguments)), name
                )
            case _ if name in _OF_THE_CLASS.split():
                return getattr(self.facts.cls, name)
        raise AttributeError(f"qfx's {self.name} has no attribute {name!r}")

    def _save_pretrained(self, module: Anything, *args: Anything, **options: Anything) -> None:
        require("compressed_tensors", "save_pretrained", "compressed-tensors")
        from qfx.bridges.checkpoints.write import save_pretrained

        save_pretrained(graph_of(module), self.facts, module.dtype, *args, **options)

    def assign(self, name: str, value: object) -> bool:
        if name in SETTINGS:
            setattr(self.facts, name, value)
        return name in SETTINGS

    def noted(self, notes: Mapping[str, Anything]) -> Mapping[str, object]:
        return {**notes, NOTE: notes[NOTE] | self.facts.settings()} if NOTE in notes else notes

    def __deepcopy__(self, memo: object) -> "Model":
        settings = {name: copy.deepcopy(getattr(self.facts, name)) for name in SETTINGS}
        return dataclasses.replace(self, facts=dataclasses.replace(self.facts, **settings))

    def generator(self, module: nn.Module) -> Function:
        """Without a cache, each step takes all the tokens so far."""

        def forward(**kwargs: object) -> object:
            return module(**{k: x for k, x in kwargs.items() if k not in _NOT_FOR_A_STEP})

        shell = self.shell(module, forward, {_MASK, *graph_of(module).signature.arguments})

        def generate(*args: object, **kwargs: object) -> object:
            return shell.generate(*args, **kwargs | {"use_cache": False})

        return generate

    def shell(
        self, module: Anything, forward: Function, parameters: set[str], cls: type | None = None
    ) -> Anything:
        """An instance of the model's class with no weights, and with this as its `forward`."""
        shell: Anything = object.__new__(cls or self.facts.cls)
        nn.Module.__init__(shell)
        # The library reads the device and the dtype from the first parameter.
        shell.nothing = nn.Parameter(torch.empty(0, dtype=module.dtype, device=module.device))
        for path, attributes in self.facts.layers.items():
            parent, _, name = path.rpartition(".")
            private.members_of(shell.get_submodule(parent))[2][name] = part = nn.Module()
            vars(part).update(
                attributes, main_input_name=shell.main_input_name, config=copy.copy(module.config)
            )
        own = inspect.signature(shell.forward)  # `generate` passes what this names.
        kept = [p for p in own.parameters.values() if p.name in parameters]

        def call(*args: object, **kwargs: object) -> object:
            threads.release()
            kwargs |= dict(zip(own.parameters, args, strict=False))
            if (output := forward(**kwargs)).logits.shape[1] == 1:
                threads.hold(output.logits)
            return output

        vars(call)["__signature__"] = own.replace(parameters=kept)
        configs = {"config": module.config, "generation_config": module.generation_config}
        shell.__dict__.update(configs, forward=call, training=False)
        return shell


def is_empty(item: object) -> bool:
    return item is None or item is False or (isinstance(item, dict) and not item)


def check_not_packed(positions: object, has_mask: bool) -> None:
    """Without a mask, the library takes positions that start again for separate documents."""
    if not isinstance(positions, Tensor) or torch.compiler.is_exporting():
        return
    if positions.shape[-1] > 1 and (positions.diff() != 1).any():
        raise Error(
            "These `position_ids` start again, as in packed sequences, and the graph was captured "
            f"{'with' if has_mask else 'without'} an attention mask. To keep the documents apart, "
            "quantize on such batches, with `use_cache=False` and no mask, and pass none. "
            "Otherwise pass a mask in both."
        )


def graph_of(module: Anything) -> Module:
    return module if isinstance(module, Module) else module.graph
