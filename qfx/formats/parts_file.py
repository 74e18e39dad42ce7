"""The `.qfx` file of a model quantized in parts: its graphs, and the floats around them."""

import zlib
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from qfx.errors import Error, warn
from qfx.formats import codec, limits, qfx_file
from qfx.formats.atomic import PathLike
from qfx.formats.codec import Json
from qfx.ir.module import Module, device_of
from qfx.ir.partial import Partial, copy_of, is_hollow

Rebuild = Callable[[Json], tuple[nn.Module, Callable[[nn.Module], object]]]
"""From what a `Partial`'s `describe` gave, to the model and that function."""


def save(whole: Partial, parts: Mapping[str, Module], path: PathLike) -> None:
    with qfx_file.within_limits():
        limits.check_nodes(sum(len(part.graph.nodes) for part in parts.values()))
        tensors, floats = dict[str, Tensor](), dict[str, object]()
        graphs = {name: qfx_file.serialize(part, tensors) for name, part in parts.items()}
        state, keys = _state(whole.model), dict[int, str]()
        for name, tensor in state.items():
            if not (is_hollow(tensor) if whole.describe else _is_inside(name, parts)):
                floats[name] = key = keys.setdefault(id(tensor), str(len(tensors)))
                tensors[key] = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        document = {
            "parts": graphs,
            "shapes": {name: list(tensor.shape) for name, tensor in state.items()},
            "floats": floats,
            "replaced": 0 if whole.describe else _checksum(state, floats),
            "modules": whole.describe and codec.encode(whole.describe(whole.model), {}),
            "left_out": whole.left_out,
            "float_multiply_adds": whole.float_multiply_adds,
        }
        qfx_file.write(document, tensors, path)


def load(path: PathLike, model: nn.Module | None, rebuild: Rebuild) -> Module | Partial:
    """A copy of `model` that calls the file's graphs. A file that has the modules needs none."""
    with qfx_file.opened(path) as (document, tensors, build):
        if "parts" not in document:
            return build(document)
        limits.check_nodes(sum(len(graph["nodes"]) for graph in document["parts"].values()))
        parts = {name: build(graph) for name, graph in document["parts"].items()}
        shapes = {name: tuple(shape) for name, shape in document["shapes"].items()}
        floats = {name: tensors[key] for name, key in document["floats"].items()}
        if any(tensor.shape != shapes[name] for name, tensor in floats.items()):
            raise ValueError("a tensor has another shape than it declares")
        left_out = {name: str(why) for name, why in document["left_out"].items()}
        replaced, work = document["replaced"], int(document["float_multiply_adds"])
        modules = document.get("modules") and rebuild(codec.decode(document["modules"], []))
    device = torch.device("cpu") if model is None else device_of(model)
    if modules:
        model, describe = modules
    elif model is None:
        raise Error(
            f"{path} holds a model that was quantized in parts, and needs that model's own code. "
            "Open it with `qfx.load(path, model)`."
        )
    else:
        model, describe = copy_of(model), None
    state = _state(model)
    _check_fit(path, shapes, {name: tuple(x.shape) for name, x in state.items()})
    _check_fit(
        path, dict.fromkeys(parts, ()), {p: () for p, _ in model.named_modules() if p in parts}
    )
    for name, tensor in floats.items():
        state[name].data = tensor.to(state[name].device, copy=True)
    if not describe and _checksum(state, floats) != replaced:
        shared = {id(state[name]) for name in floats}
        for x in (x for x in state.values() if id(x) not in shared):
            x.data = torch.full_like(x, torch.nan) if x.is_floating_point() else x.data
        warn(
            "The float weights in this model's quantized submodules are not those of the model "
            "that was saved, so the result has NaN in their place. The graphs have their own. If "
            "the model's code reads such a weight directly, load the float checkpoint first."
        )
    whole = Partial(model, {p: x.to(device) for p, x in parts.items()}, left_out, work, describe)
    return whole.to(device) if describe else whole


def _state(model: nn.Module) -> dict[str, Tensor]:
    parameters = model.named_parameters(remove_duplicate=False)
    return dict([*parameters, *model.named_buffers(remove_duplicate=False)])


def _is_inside(name: str, parts: Mapping[str, object]) -> bool:
    return any(name[:at] in parts for at, letter in enumerate(name) if letter == ".")


def _checksum(state: Mapping[str, Tensor], saved: Json) -> int:
    """Of the float tensors that the file leaves out."""
    total = 0
    for name in sorted(state.keys() - saved.keys()):
        data = state[name].detach().cpu().contiguous().flatten().view(torch.uint8)
        total = zlib.crc32(data.numpy().data, total)
    return total


def _check_fit(path: PathLike, saved: Mapping[str, object], given: Mapping[str, object]) -> None:
    for name in {**saved, **given}:
        if saved.get(name) != given.get(name):
            how = f"has shape {given.get(name)}, not {saved.get(name)}"
            how = "is missing" if name not in given else how if name in saved else "is new"
            raise Error(
                f"{path} was saved from another model: in this one, {name!r:.80} {how}. Pass the "
                "float model, built as it was for `qfx.quantize`."
            )
