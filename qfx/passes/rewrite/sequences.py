"""Which rewrites run, and in what order."""

from qfx.passes.base import Pass
from qfx.passes.recover.equalize import Equalize
from qfx.passes.rewrite.canonicalize import Canonicalize
from qfx.passes.rewrite.fold_affine import FoldAffine
from qfx.passes.rewrite.fold_batch_norm import FoldBatchNorm
from qfx.passes.rewrite.fused_attention import HoistSlicesToAttention
from qfx.passes.rewrite.hoist_slices import HoistSlices
from qfx.passes.rewrite.open_attention import OpenAttention
from qfx.targets import Target


def rewrites(target: Target, *, equalize: bool = False) -> list[Pass]:
    """The float passes, which keep the function."""
    steps = for_engines()
    if not target.fx_exact:
        whole = target.attention == "float"
        steps += [FoldAffine(), HoistSlicesToAttention() if whole else HoistSlices()]
        opens = "matmul" in target.anchors and not target.activation.dynamic
        # Attention that the engine fuses is opened only if there is nothing else to quantize.
        opening = OpenAttention(above=1 - 1e-12) if whole else OpenAttention()
        steps += [opening] if opens else []
    return steps + ([Equalize()] if equalize else [])


def for_engines() -> list[Pass]:
    return [Canonicalize(), FoldBatchNorm()]
