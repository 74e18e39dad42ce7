"""Which rewrites run, and in what order."""

from collections.abc import Callable, Iterable, Iterator

from qfx.passes.base import Pass
from qfx.passes.recover.equalize import Equalize
from qfx.passes.rewrite.as_linear import AsLinear
from qfx.passes.rewrite.canonicalize import Canonicalize
from qfx.passes.rewrite.fold_affine import FoldAffine
from qfx.passes.rewrite.fold_batch_norm import FoldBatchNorm
from qfx.passes.rewrite.fold_shuffles import FoldShuffles
from qfx.passes.rewrite.hoist_slices import HoistSlices
from qfx.passes.rewrite.open_attention import OpenAttention
from qfx.targets import Target


def rewrites(target: Target, *, equalize: bool = False, reorder: bool = True) -> list[Pass]:
    """The float passes, which keep the function. The two options change layers' own results."""
    own = _REWRITES[target.flow](target, reorder)
    return [*for_engines(), *own, *([Equalize()] if equalize else [])]


def _usual(target: Target, reorder: bool) -> Iterator[Pass]:
    if {"linear", "matmul"} <= target.anchors:
        yield AsLinear(stacks=target.activation is None)
    yield from _folds(target)
    if reorder and target.on_cpu:  # Whether it pays on a GPU or an NPU has not been measured.
        yield FoldShuffles()
    yield from _attention(target)


def _folds(target: Target) -> list[Pass]:
    return [
        FoldAffine(keep_modules=target.served or target.activation is None),
        HoistSlices(through_attention=target.attention != "float" or target.on_cpu),
    ]


def _attention(target: Target) -> list[Pass]:
    opens = "matmul" in target.anchors and target.calibrated and target.attention != "scores"
    return [OpenAttention(last_resort=target.attention == "float")] if opens else []


_REWRITES: dict[str, Callable[[Target, bool], Iterable[Pass]]] = {
    "usual": _usual,
    "npu": lambda target, _: [*_folds(target), *_attention(target)],
    "reference": lambda *_: [],
}


def for_engines() -> list[Pass]:
    return [Canonicalize(), FoldBatchNorm()]
