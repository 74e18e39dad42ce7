"""The passes. Each is a frozen dataclass of its options, called on a GraphModule."""

from qfx.passes.base import Pass
from qfx.passes.fuse.fuse_attention import FuseAttention
from qfx.passes.fuse.fuse_layers import FuseLayers
from qfx.passes.fuse.fuse_norms import FuseNorms
from qfx.passes.fuse.hoist_quantize import HoistQuantize
from qfx.passes.fuse.join_layers import JoinLayers
from qfx.passes.fuse.narrow_floats import NarrowFloats
from qfx.passes.npu.annotate import AnnotateForNpu
from qfx.passes.npu.rewrite import RewriteForNpu
from qfx.passes.pipeline import Pipeline
from qfx.passes.quantize.annotate import Annotate
from qfx.passes.quantize.calibrate import Calibrate
from qfx.passes.quantize.insert_observers import InsertObservers
from qfx.passes.quantize.insert_qdq import InsertQDQ
from qfx.passes.quantize.share_observers import ShareObservers
from qfx.passes.recover.clip_ranges import ClipRanges
from qfx.passes.recover.correct_bias import CorrectBias
from qfx.passes.recover.equalize import Equalize
from qfx.passes.recover.round_weights import RoundWeights
from qfx.passes.recover.smooth import SmoothQuant
from qfx.passes.rewrite.as_linear import AsLinear
from qfx.passes.rewrite.canonicalize import Canonicalize
from qfx.passes.rewrite.fold_affine import FoldAffine
from qfx.passes.rewrite.fold_batch_norm import FoldBatchNorm
from qfx.passes.rewrite.fold_shuffles import FoldShuffles
from qfx.passes.rewrite.hoist_slices import HoistSlices
from qfx.passes.rewrite.join_products import JoinProducts
from qfx.passes.rewrite.keep_nan import KeepNaN
from qfx.passes.rewrite.open_attention import OpenAttention

__all__ = [
    "Annotate",
    "AnnotateForNpu",
    "AsLinear",
    "Calibrate",
    "Canonicalize",
    "ClipRanges",
    "CorrectBias",
    "Equalize",
    "FoldAffine",
    "FoldBatchNorm",
    "FoldShuffles",
    "FuseAttention",
    "FuseLayers",
    "FuseNorms",
    "HoistQuantize",
    "HoistSlices",
    "InsertObservers",
    "InsertQDQ",
    "JoinLayers",
    "JoinProducts",
    "KeepNaN",
    "NarrowFloats",
    "OpenAttention",
    "Pass",
    "Pipeline",
    "RewriteForNpu",
    "RoundWeights",
    "ShareObservers",
    "SmoothQuant",
]
