"""Targets: what an engine wants from a Q/DQ graph, as data."""

import dataclasses
import platform
from collections.abc import Iterable, Set

import torch

from qfx.errors import Error
from qfx.ir.roles import ROLES
from qfx.ir.spec import Spec

TARGET = "qfx.target"
"""Key in a graph's `meta`: the Target that it was annotated for."""

NOTES = "qfx.notes"
"""Key in a graph's `meta`: a dict of further plain facts about it, which `save` keeps."""


def _roles(names: str) -> frozenset[str]:
    return frozenset(names.split())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Target:
    """Where Q/DQ pairs go and which grids they use. `dataclasses.replace` makes a variation.

    Attributes:
        name: For reports. No pass reads it.
        engine: The engine that `qfx.lower` uses unless it is given another.
        activation: The spec of the tensors that flow between ops.
        weight: The spec of weights.
        operand: The spec of a matmul's second operand, if it differs from `activation`.
        anchors: Roles of the ops that are always quantized.
        followers: Roles of the ops that are quantized only between quantized ops, where that
            saves a trip through float.
        shared: Roles of the ops whose inputs and output have one scale and zero point.
        fused: Roles of the activations that the engine applies inside the op before them.
        quantize_outputs: Whether an op's result is quantized even if only float ops use it.
        fuse_residual: Whether the engine adds a residual inside a conv, so that the conv's own
            result must reach the add unquantized.
        attention: The form of attention that the engine fuses. With "open", its two products are
            quantized, and `OpenAttention` writes the op out where that pays. With "float", the
            engine has one kernel for product, softmax and product, and they all stay in float.
        int32_bias: Whether the engine adds the bias in its int32 accumulator. Weight scales are
            then widened where the bias would overflow it.
        bias: The spec of biases, if they are stored as integers. In int32 their scale is the
            input's times the weight's.
        whole_graph: Whether the hardware has no float unit, so that every op must be one that it
            knows, with quantized operands and a quantized result.
        fixed_point: Whether it rescales by shifts alone, as Ryzen AI's NPU does. Scales then keep
            to its limits, and some ops to its approximations.
        fx_exact: Whether to make the choices of PyTorch's FX flow even where they are poor:
            sharing is not transitive, and a matmul's constant operand counts as an activation.
    """

    name: str
    engine: str = "openvino"
    activation: Spec
    weight: Spec
    operand: Spec | None = None
    anchors: Set[str] = _roles("conv conv_transpose linear matmul")
    followers: Set[str] = frozenset()
    shared: Set[str] = _roles("max_pool cat reshape select")
    fused: Set[str] = _roles("relu clamp")
    quantize_outputs: bool = False
    fuse_residual: bool = False
    attention: str = "open"
    int32_bias: bool = True
    bias: Spec | None = None
    whole_graph: bool = False
    fixed_point: bool = False
    fx_exact: bool = False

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
        if self.attention not in ("open", "float"):
            raise Error(f"`attention` is 'open' or 'float', not {self.attention!r}.")
        if any(spec and spec.dynamic for spec in (self.weight, self.bias)):
            raise Error("Only a target's activations can be dynamic, not its weights or biases.")
        specs = filter(None, (self.activation, self.weight, self.operand, self.bias))
        own = [spec for spec in specs if spec.dtype != torch.int32]
        if self.fixed_point and any(s.axis is not None or not s.symmetric for s in own):
            raise Error("A target with `fixed_point` needs symmetric, per-tensor specs.")


_SYMMETRIC = Spec(symmetric=True)
_PER_CHANNEL = Spec(symmetric=True, bounds=(-127, 127), axis=0)

_CPU = Target(
    name="cpu-vnni",
    activation=Spec(dtype=torch.uint8),
    weight=_PER_CHANNEL,
    operand=_SYMMETRIC,
    followers=_roles("add mul cat max_pool avg_pool reshape"),
    fused=_roles("relu clamp activation gate"),
)

_POWER_OF_TWO = Spec(symmetric=True, observer="power_of_two")

_NPU = Target(
    name="ryzenai-int8",
    engine="onnxruntime",
    activation=Spec(dtype=torch.uint8),
    weight=Spec(symmetric=True, bounds=(-127, 127)),
    bias=Spec(dtype=torch.int32, symmetric=True),
    anchors=_roles(
        "conv conv_transpose linear matmul add mul cat max_pool avg_pool relu clamp activation "
        "gate softmax reshape select resize"
    ),
    shared=_roles("max_pool reshape resize"),
    fused=frozenset(),  # `AnnotateForNpu` has the rules, which are finer than roles.
    quantize_outputs=True,
    whole_graph=True,
)

PRESETS = {
    target.name: target
    for target in (
        _CPU,
        # Without VNNI, two uint8 × int8 products are summed in 16 bits: 2 × 255 × 64 just fits.
        dataclasses.replace(
            _CPU,
            name="cpu-avx2",
            weight=dataclasses.replace(_PER_CHANNEL, observer="paired"),
            operand=dataclasses.replace(_SYMMETRIC, bounds=(-64, 64)),
        ),
        Target(
            name="cpu-dynamic",
            engine="onnxruntime",
            activation=Spec(dtype=torch.uint8, dynamic=True),
            weight=dataclasses.replace(_PER_CHANNEL, observer="paired"),
            anchors=_roles("linear matmul"),
            int32_bias=False,
        ),
        # AMD Quark's XINT8, INT8_CNN_DEFAULT and INT16_CNN_DEFAULT.
        dataclasses.replace(
            _NPU,
            name="ryzenai",
            activation=dataclasses.replace(_POWER_OF_TWO, dtype=torch.uint8),
            weight=dataclasses.replace(_POWER_OF_TWO, bounds=(-127, 127)),
            bias=dataclasses.replace(_POWER_OF_TWO, bounds=(-127, 127)),
            shared=_NPU.shared | _roles("avg_pool cat select"),
            int32_bias=False,
            fixed_point=True,
        ),
        _NPU,
        dataclasses.replace(
            _NPU,
            name="ryzenai-int16",
            activation=Spec(dtype=torch.uint16),
            weight=Spec(dtype=torch.int16, symmetric=True, bounds=(-32767, 32767)),
        ),
        # MIGraphX has int8 kernels for convolution and dot alone.
        Target(
            name="migraphx",
            engine="migraphx",
            activation=_SYMMETRIC,
            weight=_PER_CHANNEL,
            anchors=_roles("conv linear matmul"),
            followers=_roles("add cat max_pool avg_pool reshape"),
            fuse_residual=True,
            attention="float",
            int32_bias=False,
        ),
        Target(
            name="tensorrt",
            engine="tensorrt",
            activation=_SYMMETRIC,
            weight=_PER_CHANNEL,
            followers=_roles("add cat max_pool avg_pool reshape"),
            fuse_residual=True,
            attention="float",
            int32_bias=False,
        ),
        Target(
            name="qnnpack",
            activation=Spec(observer="histogram", eps=2**-12),
            weight=dataclasses.replace(_PER_CHANNEL, eps=2**-12),
            anchors=frozenset(ROLES.values()) - _roles("attention gate select"),
            shared=_roles("max_pool avg_pool cat reshape resize relu clamp"),
            fused=_roles("relu"),
            quantize_outputs=True,
            int32_bias=False,
            fx_exact=True,
        ),
    )
}


def host_saturates() -> bool:
    """Whether this is an x86 CPU without VNNI, whose int8 kernels can saturate."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    if not hasattr(torch.cpu, "get_capabilities"):
        return not torch.cpu._is_vnni_supported()
    features = torch.cpu.get_capabilities()
    return not (features.get("avx512_vnni") or features.get("avx_vnni"))


def get_target(target: Target | str) -> Target:
    """The preset of that name. "cpu" stands for "cpu-vnni" or "cpu-avx2", by this machine."""
    if isinstance(target, Target):
        return target
    if target == "cpu":
        return PRESETS["cpu-avx2" if host_saturates() else "cpu-vnni"]
    if not isinstance(target, str) or target not in PRESETS:
        names = ", ".join(map(repr, ["cpu", *PRESETS]))
        raise Error(f"There is no target {target!r}. Use a qfx.Target or one of: {names}.")
    return PRESETS[target]
