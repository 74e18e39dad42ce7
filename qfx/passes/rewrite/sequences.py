"""Which rewrites run, and in what order."""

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
    steps = for_engines()
    if not target.fx_exact:
        fused = target.attention == "float"
        if {"linear", "matmul"} <= target.anchors and not target.whole_graph:
            steps.append(AsLinear())
        steps += [FoldAffine(), HoistSlices(through_attention=not fused)]
        on_cpu = target.engine in ("openvino", "onnxruntime") and not target.whole_graph
        if reorder and on_cpu:  # Whether it pays on a GPU or an NPU has not been measured.
            steps.append(FoldShuffles())
        if "matmul" in target.anchors and target.calibrated and target.attention != "scores":
            steps.append(OpenAttention(last_resort=fused))
    return steps + ([Equalize()] if equalize else [])


def for_engines() -> list[Pass]:
    return [Canonicalize(), FoldBatchNorm()]
