"""Equal code for the parts of a model that export cannot follow. It runs only while tracing."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from qfx.capturing.model import lock
from qfx.ir import private
from qfx.ir.ops.experts import EXPERTS
from qfx.ir.types import Anything, Function

_OF_EXPERTS = ("has_gate", "has_bias", "is_transposed", "down_proj")


@contextlib.contextmanager
def standing_in(forwards: Mapping[nn.Module, Function]) -> Iterator[None]:
    """Each function takes the module's own `forward`, and then its arguments."""

    def either(ours: Function, own: Function, *args: object, **kwargs: object) -> object:
        return ours(own, *args, **kwargs) if torch.compiler.is_exporting() else own(*args, **kwargs)

    with lock, contextlib.ExitStack() as undo:
        for module, ours in forwards.items():
            own, names = module.forward, vars(module)
            had = functools.partial(names.update, forward=own)
            undo.callback(had if "forward" in names else functools.partial(names.pop, "forward"))
            names["forward"] = functools.wraps(own)(functools.partial(either, ours, own))
        yield


def usual(model: nn.Module) -> dict[nn.Module, Function]:
    found: dict[nn.Module, Function] = {}
    for module in model.modules():
        if all(hasattr(module, name) for name in _OF_EXPERTS):
            found[module] = functools.partial(_experts, module)
        elif any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "longrope")):
            found[module] = functools.partial(_rotary, module)
    return found


def _experts(module: Anything, own: Function, *args: Tensor, **kwargs: Tensor) -> Tensor:
    x, chosen, shares = inspect.signature(own).bind(*args, **kwargs).args[:3]

    def layer(name: str, x: Tensor) -> Tensor:
        stack = getattr(module, name)
        matrices = (stack.transpose(1, 2) if module.is_transposed else stack).flatten(0, 1)
        y = EXPERTS(x, matrices, chosen, len(stack))
        return y + getattr(module, f"{name}_bias")[chosen] if module.has_bias else y

    inner = layer("gate_up_proj" if module.has_gate else "up_proj", x[:, None])
    y = layer("down_proj", module._apply_gate(inner) if module.has_gate else module.act_fn(inner))
    if getattr(module, "has_post_expert_norm", False):
        y = module._apply_post_expert_norm(y.flatten(0, 1), chosen.flatten()).view_as(y)
    return (y * shares[..., None]).sum(1).to(x.dtype)


def _rotary(module: Anything, own: Function, *args: object, **kwargs: object) -> object:
    """The library keeps frequencies for the longest text so far. These are a new model's."""
    given = inspect.signature(own).bind(*args, **kwargs).arguments
    positions, layer = given["position_ids"], given.get("layer_type")
    kind = module.rope_type if layer is None else module.rope_type[layer]
    prefix, twin = f"{layer}_" if layer else "", copy.copy(module)
    vars(twin)["_buffers"] = buffers = dict(private.members_of(module)[1])
    buffers[f"{prefix}inv_freq"] = getattr(module, f"{prefix}original_inv_freq").clone()
    if "dynamic" in kind:
        options = {"seq_len": positions.max() + 1, **({"layer_type": layer} if layer else {})}
        made = ROPE_INIT_FUNCTIONS[kind](module.config, positions.device, **options)
        buffers[f"{prefix}inv_freq"] = made[0]
        twin.rope_type = "default" if layer is None else {layer: "default"}
    return type(module).forward(twin, *args, **kwargs)
