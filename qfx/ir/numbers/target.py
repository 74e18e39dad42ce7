"""A target: what an engine wants from a Q/DQ graph. Each base class is one group of its fields."""

import dataclasses
import enum
from collections.abc import Iterable, Set
from typing import Literal

import torch

from qfx.errors import Error
from qfx.ir.numbers.formats import FLOAT4
from qfx.ir.numbers.spec import Spec
from qfx.ir.roles import ROLES

CPU_ENGINES = ("openvino", "onnxruntime")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Specs:
    """How each kind of tensor is quantized.

    Attributes:
        activation: The spec of the tensors that flow between ops. With None, only weights are
            quantized.
        weight: The spec of weights.
        operand: The spec of a matmul's second operand, if it differs from `activation`.
        bias: The spec of biases, if they are stored as integers. In int32 their scale is the
            input's times the weight's.
        embedding: The spec of embedding tables, if they are quantized. Any axis stands for rows.
    """

    activation: Spec | None
    weight: Spec
    operand: Spec | None = None
    bias: Spec | None = None
    embedding: Spec | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Placement:
    """Where Q/DQ pairs go.

    Attributes:
        anchors: Roles of the ops that are always quantized.
        followers: Roles of the ops that are quantized only between quantized ops, where that
            saves a trip through float.
        shared: Roles of the ops whose inputs and output have one scale and zero point.
        quantize_outputs: Whether an op's result is quantized even if only float ops use it.
        fx_exact: Whether to make the choices of PyTorch's FX flow even where they are poor:
            sharing is not transitive, and a matmul's constant operand counts as an activation.
    """

    anchors: Set[str] = frozenset({"conv", "conv_transpose", "linear", "matmul"})
    followers: Set[str] = frozenset()
    shared: Set[str] = frozenset({"max_pool", "cat", "reshape", "select"})
    quantize_outputs: bool = False
    fx_exact: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fusions:
    """What the engine runs as one kernel, so that no Q may come between.

    Attributes:
        fused: Roles of the activations that it applies inside the op before them.
        fuse_residual: Whether it adds a residual inside a conv, so that the conv's own result must
            reach the add unquantized.
        attention: With "open", attention's two products are quantized, and `OpenAttention`
            decomposes the op where that pays. With "float", the engine has one kernel for product,
            softmax and product, and they all stay in float. With "scores", that kernel takes its
            query and key quantized, and the rest stays in float.
    """

    fused: Set[str] = frozenset({"relu", "clamp"})
    fuse_residual: bool = False
    attention: str = "open"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arithmetic:
    """What the hardware computes with.

    Attributes:
        int32_bias: Whether it adds the bias in its int32 accumulator. Weight scales are then
            widened where the bias would overflow it.
        whole_graph: Whether it has no float unit, so that every op must be one that it knows, with
            quantized operands and a quantized result.
        fixed_point: Whether it rescales by shifts alone, as Ryzen AI's NPU does. Scales then keep
            to its limits, and some ops to its approximations.
    """

    int32_bias: bool = True
    whole_graph: bool = False
    fixed_point: bool = False


class Repair(enum.Enum):
    """What a layer gets if the quantized model falls short, from the cheapest means on."""

    PER_TOKEN = "a scale for each token"
    WEIGHTS = "its input in float"
    BIAS = "its input in float, and a corrected bias"
    WIDER = "8 bits"
    FLOAT = "it in float"


@dataclasses.dataclass(frozen=True)
class Rules:
    """The choices inside passes that follow from `fx_exact` and `whole_graph`.

    Attributes:
        spares_masks: Ops that work with an attention mask stay in float.
        spares_unreached: So do those that calibration never reached.
        batch_norm_1d: A batch norm with fewer than four axes can be quantized.
        matmul_weights: A matmul's constant operand counts as a weight.
        computed_channels: A computed weight has a scale for each channel.
        shares_with_numbers: A sum or product with a number has its operand's grid.
        shares_transitively: Tensors that share an observer with a third share it with each other.
        roomy_grids: A range may be widened for what calibration did not see.
        channels_last: A prepared CNN's weights may change their layout.
        mixes: `overrides` may give some layers the specs of another target.
        every_op: Each op needs quantized operands, and not only the layers.
    """

    spares_masks: bool = True
    spares_unreached: bool = True
    batch_norm_1d: bool = True
    matmul_weights: bool = True
    computed_channels: bool = False
    shares_with_numbers: bool = False
    shares_transitively: bool = True
    roomy_grids: bool = True
    channels_last: bool = True
    mixes: bool = True
    every_op: bool = False


_FX = Rules(**{x.name: not x.default for x in dataclasses.fields(Rules) if x.name != "every_op"})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Target(Arithmetic, Fusions, Placement, Specs):
    """The fields of all four groups, under a name. `dataclasses.replace` makes a variation.

    Attributes:
        name: For reports. No pass reads it.
        engine: The engine that `qfx.lower` uses unless it is given another.
    """

    name: str
    engine: str = "openvino"

    @property
    def calibrated(self) -> bool:
        """Whether its activations get their ranges from calibration data."""
        spec = self.activation
        return spec is not None and (spec.has_global_scale or not spec.dynamic)

    @property
    def flow(self) -> Literal["usual", "reference", "npu"]:
        """Which list of passes it gets."""
        return "reference" if self.fx_exact else "npu" if self.whole_graph else "usual"

    @property
    def rules(self) -> Rules:
        rules = _FX if self.fx_exact else Rules()
        return dataclasses.replace(rules, mixes=False, every_op=True) if self.whole_graph else rules

    @property
    def on_cpu(self) -> bool:
        return self.engine in CPU_ENGINES and not self.whole_graph

    @property
    def served(self) -> bool:
        """Whether a model of transformers is to come out so that a checkpoint can hold it."""
        return self.engine == "triton" or self.weight.dtype == FLOAT4

    def __post_init__(self) -> None:
        known = set(ROLES.values())
        for field in ("anchors", "followers", "shared", "fused"):
            given = getattr(self, field)
            if isinstance(given, str) or not isinstance(given, Iterable):
                raise Error(f"`{field}` is a set of roles, such as {{'conv'}}, not {given!r}.")
            roles = frozenset(given)
            if unknown := sorted(roles - known, key=str):
                raise Error(f"`{field}` has unknown roles {unknown}. Use some of {sorted(known)}.")
            object.__setattr__(self, field, roles)
        if self.attention not in ("open", "float", "scores"):
            raise Error(f"`attention` is 'open', 'float' or 'scores', not {self.attention!r}.")
        if any(spec and spec.dynamic for spec in (self.weight, self.bias, self.embedding)):
            raise Error("Only a target's activations can be dynamic, not its weights or biases.")
        others = filter(None, (self.activation, self.operand, self.bias))
        if any(spec.block_size and not spec.in_dynamic_blocks for spec in others):
            raise Error(
                "Only a target's weights and embeddings can have a `block_size`, and dynamic FP4."
            )
        if self.activation is None and (self.whole_graph or self.fx_exact or self.bias):
            raise Error("A target with `whole_graph`, `fx_exact` or `bias` needs an `activation`.")
        specs = filter(None, (self.activation, self.weight, self.operand, self.bias))
        own = [spec for spec in specs if spec.dtype != torch.int32]
        if self.fixed_point and any(s.axis is not None or not s.symmetric for s in own):
            raise Error("A target with `fixed_point` needs symmetric, per-tensor specs.")
