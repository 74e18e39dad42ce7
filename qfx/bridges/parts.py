"""Quantizing a model in parts, with what its library knows of them."""

import sys
from collections.abc import Callable

import torch
from torch import nn

from qfx.bridges.entry import capture_of, check_transformers
from qfx.capturing.dynamic_axes import DynamicShapes
from qfx.capturing.model import Capture, close
from qfx.data.batches import Batches
from qfx.drivers.parts import Joints, Quantize, quantize_parts
from qfx.formats.codec import Json
from qfx.ir import private
from qfx.ir.module import Module, device_of
from qfx.ir.partial import Partial
from qfx.ir.types import Anything

_JOINS = "It joins the encoders' results with the text"


def _language_model(model: nn.Module) -> nn.Module | None:
    if "transformers.modeling_utils" not in sys.modules or not hasattr(model, "get_decoder"):
        return None
    check_transformers()
    from qfx.bridges.transformers.multimodal import language_model

    return language_model(private.uncompiled(model))


def is_multimodal(model: nn.Module, batches: Batches) -> bool:
    """Whether it generates text from data that has pictures or sounds."""
    if _language_model(model) is None:
        return False
    given = next(iter(batches)).kwargs
    others = (x for name, x in given.items() if name != "inputs_embeds" and torch.is_tensor(x))
    return any(x.is_floating_point() for x in others)


def quantize(
    model: Anything, batches: Batches, dynamic_shapes: DynamicShapes | None, each: Quantize
) -> Module | Partial:
    if not is_multimodal(model, batches):
        joints = Joints(lambda _, module: capture_of(module), _cache_readers(model, batches))
        return quantize_parts(model, batches, dynamic_shapes, each, joints)
    from qfx.bridges.transformers import multimodal

    paths = {module: path for path, module in private.uncompiled(model).named_modules()}
    decoder, table = paths[_language_model(model)], paths[model.get_input_embeddings()]
    around = ["", *(decoder[:i] for i, letter in enumerate(decoder) if letter == ".")]

    def capture(path: str, module: nn.Module) -> Capture:
        return multimodal.capture if path == decoder else capture_of(module)

    joints = Joints(capture, dict.fromkeys(around, _JOINS), [table])
    whole = quantize_parts(model, batches, dynamic_shapes, each, joints)
    assert isinstance(whole, Partial)
    return _without_floats(whole, batches, table)


def _cache_readers(model: Anything, batches: Batches) -> dict[str, str]:
    """`generate` will give these a cache, which the data's calls lack."""
    generates = "transformers" in sys.modules and getattr(model, "can_generate", bool)()
    if not generates or next(iter(batches)).kwargs.get("use_cache") is False:
        return {}
    from qfx.bridges.transformers.recurrence import takes_cache

    modules = private.uncompiled(model).named_modules()
    return {path: "It reads the cache" for path, x in modules if path and takes_cache(x)}


@torch.no_grad()
def _without_floats(whole: Partial, batches: Batches, table: str) -> Partial:
    """The same parts in modules that a file can hold, if those give the same results."""
    from qfx.bridges.transformers import skeleton

    call, parts = next(iter(batches)), whole.parts
    try:
        model = skeleton.built(skeleton.data_of(whole.model))
        for path, module in whole.model.named_modules(remove_duplicate=False):
            inside = any(f"{path}.".startswith(f"{part}.") for part in parts)
            kept = private.members_of(module)[inside and (path != table or table in parts) : 2]
            for name, x in (item for members in kept for item in members.items()):
                setattr(model.get_submodule(path), name, x)
        own = whole.left_out, whole.float_multiply_adds, skeleton.data_of
        lean = Partial(model, parts, *own).to(device_of(whole))
        expected, actual = call.outputs(whole)[0], call.outputs(lean)[0]
    except Exception:  # Its code needs more than plain data, and so a file needs the model.
        return whole
    return lean if close(expected, actual, 0) and not actual.isnan().any() else whole


def rebuild(data: Json) -> tuple[nn.Module, Callable[[nn.Module], object]]:
    check_transformers()
    from qfx.bridges.transformers import skeleton

    return skeleton.built(data), skeleton.data_of
