"""What is checked before a checkpoint appears."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch.fx import Node

from qfx.bridges.checkpoints.layers import unfit
from qfx.bridges.checkpoints.read import read
from qfx.capturing.failure import quiet
from qfx.capturing.model import close, tolerance_for
from qfx.capturing.plain import plain_call
from qfx.engines import reference
from qfx.errors import Error, muted, summary, warn
from qfx.formats import atomic
from qfx.ir.analysis.origin import name_of
from qfx.ir.analysis.served import siblings
from qfx.ir.calls.tree import tensors_in
from qfx.ir.edit import constant_of, operand
from qfx.ir.module import Module
from qfx.ir.numbers import float4, qdq
from qfx.ir.types import Anything, Function, Runtime


def check_folder(folder: Path) -> None:
    atomic.check_folder(folder)
    config, weights = folder / "config.json", [*folder.glob("*.safetensors"), *folder.glob("*.bin")]
    if weights and config.is_file() and b"quantization_config" not in config.read_bytes():
        raise Error(f"{folder} holds a float model, which would be lost. Name another folder.")


def warn_of_loaders(graph: Module, groups: Sequence[Anything]) -> None:
    """Of what the format can say, but one of its loaders cannot take."""
    group_of = {name: i for i, scheme in enumerate(groups) for name in scheme.targets}
    for layers in siblings(graph.graph):
        joined = [x for x in map(name_of, layers) if x.endswith("_proj")]
        if len({group_of.get(name) for name in joined}) > 1:
            warn(f"vLLM may join {' and '.join(joined)}, and then needs them in one format.")
            break
    experts = [x.weights for x in groups if x.targets[0].startswith("re:")]
    if len(experts) > 1 or any(not x.symmetric or x.strategy == "tensor_group" for x in experts):
        warn(
            "The checkpoint is for vLLM and qfx. transformers misreads experts that have zero "
            "points, NVFP4 or several formats. For transformers, use 'gpu-w4' or 'gpu-w8'."
        )


@torch.no_grad()
def check_results(graph: Module, folder: Path) -> None:
    """Both run without rounding their activations, which would hide a small difference."""
    random = torch.Generator().manual_seed(0)
    given = {name: _drawn(name, x, random) for name, x in plain_call(graph).kwargs.items()}
    with muted(), quiet():
        try:
            model = read(folder)[0]
        except Error as error:
            why = f"the model's class does not load it again ({summary(error.__cause__ or error)})"
            raise unfit(why, "Use `qfx.save`") from error
        own = {
            k: x.to("cpu", model.dtype if x.is_floating_point() else None) for k, x in given.items()
        }
        expected = tensors_in(model(**own))[0]
    actual = reference.run(graph, graph.signature.flatten((), given), _unrounded)[0].cpu()
    if not close(expected, actual, max(4 * tolerance_for(expected), 0.01)):
        remedy = "A pass has changed more than its layers' weights. Use `qfx.save`"
        raise unfit("the model's own code gives other results on those weights", remedy)


def _drawn(name: str, ones: Anything, random: torch.Generator) -> Anything:
    ones = ones[:1]
    if ones.is_floating_point() and "mask" not in name:
        return torch.rand(ones.shape, generator=random).to(ones)
    if name.endswith("position_ids"):
        return ones.cumsum(-1) - 1
    return (
        torch.randint(3, 16, ones.shape, generator=random).to(ones) if "input_ids" in name else ones
    )


def _unrounded(node: Node, args: Sequence[Runtime], compute: Function) -> Runtime:
    source = node
    while qdq.is_qdq(source):
        source = operand(source)
    rounds = node.target is float4.ROUND or (source is not node and constant_of(source) is None)
    return args[0] if rounds else compute(*args)
