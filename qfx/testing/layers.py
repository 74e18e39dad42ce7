"""The layers that models are drawn from. Each writes an expression in the tensor `x`."""

import math
from collections.abc import Callable
from typing import TypeVar

from qfx.testing.draft import Draft

Layer = Callable[[Draft, str], str | None]
"""Returns an expression, or None if the layer does not fit a tensor of that shape."""

LAYERS: dict[str, Layer] = {}
Writer = TypeVar("Writer", bound=Layer)


def _layer(function: Writer) -> Writer:
    LAYERS[function.__name__] = function
    return function


def _call(d: Draft, x: str, module: str, **options: object) -> str:
    """Options that are None are left at their defaults, so that a shrunken model reads easily."""
    given = ", ".join(f"{name}={value!r}" for name, value in options.items() if value is not None)
    return f"{d.attribute(f'nn.{module}({given})')}({x})"


def _spelled(name: str, *spellings: str) -> None:
    def write(d: Draft, x: str) -> str:
        spelling = d.choice(*spellings)
        return f"{d.attribute(spelling)}({x})" if spelling[:3] == "nn." else spelling.format(x)

    LAYERS[name] = write


def _one_of(d: Draft, *layers: Layer) -> Layer:
    return d.choice(*layers)


def _divisor(d: Draft, n: int) -> int:
    return d.choice(*(k for k in range(1, n + 1) if n % k == 0))


@_layer
def linear(d: Draft, x: str) -> str:
    sizes = {"in_features": d.shape(x)[-1], "out_features": d.integer(1, 8)}
    return _call(d, x, "Linear", **sizes, bias=d.choice(None, False))


@_layer
def conv(d: Draft, x: str, **more: object) -> str | None:
    _, channels, *sides = d.shape(x)
    if not sides:
        return None
    groups, kernel = _divisor(d, channels), d.integer(1, min(3, *sides))
    options = {
        "in_channels": channels,
        "out_channels": groups * d.integer(1, max(1, 6 // groups)),
        "kernel_size": kernel,
        "stride": d.choice(None, None, 2),
        "padding": d.choice(None, 1),
        "dilation": d.choice(None, None, 2) if 2 * kernel - 1 <= min(sides) else None,
        "groups": groups if groups > 1 else None,
        "bias": d.choice(None, False),
    }
    if kernel == 1 and options["stride"] and options["padding"]:
        options["dilation"] = None  # PyTorch's own kernel can crash on this.
    return _call(d, x, f"Conv{len(sides)}d", **options | more)


@_layer
def padded_conv(d: Draft, x: str) -> str | None:
    if min(d.shape(x)[2:], default=0) < 3:
        return None
    mode = d.choice(None, "reflect", "replicate", "circular")
    return conv(d, x, stride=None, padding=d.choice("same", 1), padding_mode=mode)


@_layer
def conv_transpose(d: Draft, x: str) -> str | None:
    _, channels, *sides = d.shape(x)
    if not sides or max(sides) > 8:
        return None
    groups, kernel, stride = _divisor(d, channels), d.integer(1, 3), d.integer(1, 2)
    options = {"in_channels": channels, "out_channels": groups * d.integer(1, 3)}
    options |= {"kernel_size": kernel, "stride": stride, "groups": groups}
    options |= {"padding": d.integer(0, kernel // 3), "output_padding": d.integer(0, stride - 1)}
    return _call(d, x, f"ConvTranspose{len(sides)}d", **options, bias=d.choice(None, False))


@_layer
def batch_norm(d: Draft, x: str, **options: object) -> str:
    shape = d.shape(x)
    return _call(d, x, f"BatchNorm{max(len(shape) - 2, 1)}d", num_features=shape[1], **options)


@_layer
def conv_block(d: Draft, x: str) -> str | None:
    if (first := conv(d, x)) is None:
        return None
    result = batch_norm(d, d.line(first, private=True))
    if d.flag():
        result = f"F.relu({d.line(result, private=True)})"
    if d.flag() and len(d.shape(x)) == 4:
        last = d.line(result, private=True)
        return LAYERS["max_pool"](d, last) or f"F.relu({last})"
    return result


@_layer
def folded_norm(d: Draft, x: str) -> str | None:
    """Any layer with weights, then a batch norm, whether or not that is over its channels."""
    first = _one_of(d, linear, conv, conv_transpose)(d, x)
    options = {"affine": d.choice(None, False), "eps": d.choice(None, 0.1)}
    return first and batch_norm(d, d.line(first), **options)


@_layer
def affine(d: Draft, x: str) -> str:
    """A product, then arithmetic with constants along any one axis."""
    x = d.line(_one_of(d, linear, conv, matmul)(d, x) or linear(d, x))
    shape = d.shape(x)
    sizes = [shape[axis := d.choice(1, len(shape) - 1)], *[1] * (len(shape) - axis - 1)]
    a, b = (d.attribute(f"nn.Parameter(torch.rand({sizes}) + 0.5)") for _ in range(2))
    return d.choice(f"{x} * {a} + {b}", f"({x} - {a}) / {b}", f"{a} - {b} * {x}")


@_layer
def shared(d: Draft, x: str) -> str:
    """One module, called twice."""
    shape = d.shape(x)
    module = f"nn.Linear({shape[-1]}, {shape[-1]})"
    if len(shape) > 2 and d.flag():
        module = f"nn.Conv{len(shape) - 2}d({shape[1]}, {shape[1]}, 3, padding=1)"
    name = d.attribute(module)
    return f"{name}({x}) + {name}({d.tensor(lambda other: other == shape)})"


@_layer
def shared_block(d: Draft, x: str) -> str:
    """One linear layer, called twice with a norm or a ReLU after just one of the calls."""
    width = d.shape(x)[-1]
    name = d.attribute(f"nn.Linear({width}, {width})")
    after = _one_of(d, batch_norm, LAYERS["relu"])(d, d.line(f"{name}({x})"))
    return f"{name}({d.line(str(after))})"


def _binary(name: str, *spellings: str) -> None:
    def write(d: Draft, x: str) -> str:
        shape = d.shape(x)

        def broadcasts(other: tuple[int, ...]) -> bool:
            pairs = zip(other, shape, strict=False)
            return len(other) == len(shape) and all(a in (1, b) for a, b in pairs)

        return d.choice(*spellings).format(x, d.tensor(broadcasts))

    LAYERS[name] = write


_binary("add", "{} + {}", "torch.add({}, {})")
_binary("mul", "{} * {}", "torch.mul({}, {})")
_binary("arithmetic", "{} - {}", "torch.add({}, {}, alpha=2)", "torch.maximum({}, other={})")
_binary("in_place", "({} * 2).add_({})", "({} + 1).mul_({}).relu_()")


@_layer
def residual(d: Draft, x: str) -> str:
    shape = d.shape(x)
    if len(shape) == 2:
        branch = _call(d, x, "Linear", in_features=shape[1], out_features=shape[1])
    else:
        sizes = {"in_channels": shape[1], "out_channels": shape[1], "kernel_size": 3}
        branch = _call(d, x, f"Conv{len(shape) - 2}d", **sizes, padding=1)
    total = f"{d.line(branch)} + {x}"
    return f"F.relu({total})" if d.flag() else total


@_layer
def cat(d: Draft, x: str) -> str:
    shape = d.shape(x)
    axis = d.integer(1, len(shape) - 1)

    def joins(other: tuple[int, ...]) -> bool:
        return len(other) == len(shape) and other[:axis] + other[axis + 1 :] == rest

    rest = shape[:axis] + shape[axis + 1 :]
    others = [d.tensor(joins) for _ in range(d.integer(1, 2))]
    return f"torch.cat([{', '.join(d.choice([x, *others], [*others, x]))}], {axis})"


def _pool(kind: str, **options: tuple[object, ...]) -> Layer:
    def write(d: Draft, x: str) -> str | None:
        sides = d.shape(x)[2:]
        if min(sides, default=0) < 2:
            return None
        kernel = d.integer(2, min(3, *sides))
        drawn = {"stride": (None, 1, 2), "padding": (None, 1), "ceil_mode": (None, True), **options}
        window = {name: d.choice(*values) for name, values in drawn.items()}
        return _call(d, x, f"{kind}Pool{len(sides)}d", kernel_size=kernel, **window)

    return write


def _adaptive_pool(kind: str) -> Layer:
    def write(d: Draft, x: str) -> str | None:
        sizes = tuple(d.integer(1, 4) for _ in d.shape(x)[2:])
        return _call(d, x, f"Adaptive{kind}Pool{len(sizes)}d", output_size=sizes) if sizes else None

    return write


LAYERS["max_pool"] = _pool("Max")
LAYERS["avg_pool"] = _pool("Avg", count_include_pad=(None, False))
LAYERS["adaptive_avg_pool"] = _adaptive_pool("Avg")
LAYERS["adaptive_max_pool"] = _adaptive_pool("Max")

_spelled("relu", "nn.ReLU()", "F.relu({})")
_spelled("hardtanh", "nn.Hardtanh()", "F.hardtanh({}, -0.5, 2.0)")
_spelled("clamp", "nn.ReLU6()", "torch.clamp({}, -1.0, 0.5)", "torch.clamp({}, min=0.1)")
_spelled("squash", "nn.Sigmoid()", "torch.tanh({})", "nn.Hardsigmoid()", "nn.Softmax(1)")
_spelled("leak", "nn.LeakyReLU(0.2)", "nn.Hardswish()", "nn.ELU()", "nn.PReLU()")
_spelled("gate", "nn.GELU()", "F.silu({})", "nn.Mish()")
_spelled("dropout", "nn.Dropout()")
_spelled("by_number", "{} + 1.5", "{} * 0.25", "3 * {}")
_spelled("flatten", "torch.flatten({}, 1)")
_spelled("transpose", "{}.transpose(1, -1)", "{}.transpose(1, -1).contiguous()")
_spelled("mask", "{0} * ({0} > 0)", "{0}.masked_fill({0} < 0, -1.0)", "{0} + (({0} > 0) * 2 + 1)")


@_layer
def mean(d: Draft, x: str) -> str:
    rank = len(d.shape(x))
    return f"torch.mean({x}, {d.integer(1, rank - 1)}, {rank == 2 or d.flag()})"


@_layer
def reduction(d: Draft, x: str) -> str:
    rank = len(d.shape(x))
    axes = tuple(range(first := d.integer(1, rank - 1), d.integer(first + 1, rank)))
    op, keep = d.choice("sum", "mean", "amax", "amin"), len(axes) == rank - 1 or d.flag()
    return f"{x}.{op}({axes}, {keep})"


@_layer
def reshape(d: Draft, x: str) -> str:
    size = math.prod(d.shape(x)[1:])
    rows = _divisor(d, size)
    split = f"{x}.reshape(-1, {rows}, {size // rows})"
    return d.choice(split, f"{x}.unsqueeze(-1)") if len(d.shape(x)) < 5 else split


@_layer
def resize(d: Draft, x: str) -> str | None:
    sides = d.shape(x)[2:]
    if not sides or max(sides) > 8:
        return None
    mode = d.choice("nearest", ["linear", "bilinear", "trilinear"][len(sides) - 1])
    size = d.choice("scale_factor=2.0", "scale_factor=1.5", f"size={d.integer(1, 9)}")
    return f"F.interpolate({x}, {size}, mode={mode!r})"


@_layer
def select(d: Draft, x: str) -> str | None:
    options = f"{x}[:, 1:]", f"{x}[..., ::2]", f"{x}.chunk(2, 1)[0]", f"F.pad({x}, (1, 2))"
    return d.choice(*options) if d.shape(x)[1] > 1 else None


@_layer
def write_to_slice(d: Draft, x: str) -> str:
    copy, index = d.line(f"{x}.clone()", private=True), d.choice(":, 0", "..., -1:", ":, ::2")
    return f"({copy}[{index}].{d.choice('add_(1)', 'mul_(2)', 'zero_()')}, {copy})[1]"


@_layer
def norm(d: Draft, x: str) -> str | None:
    shape = d.shape(x)
    if d.flag() and len(shape) > 2 and math.prod(shape[2:]) > 2:
        return _call(d, x, "GroupNorm", num_groups=_divisor(d, shape[1]), num_channels=shape[1])
    return _call(d, x, "LayerNorm", normalized_shape=shape[-1]) if shape[-1] > 2 else None


@_layer
def matmul(d: Draft, x: str) -> str | None:
    shape = d.shape(x)
    if len(shape) < 3 or shape[-2] > 16:
        return None
    return f"torch.matmul({x}, {d.tensor(lambda other: other == shape)}.transpose(-1, -2))"


@_layer
def by_parameter(d: Draft, x: str) -> str:
    width, columns = d.shape(x)[-1], d.integer(1, 5)
    matrix = d.attribute(f"nn.Parameter(torch.randn({width}, {columns}))")
    einsum = f"torch.einsum('...i,ij->...j', {x}, {matrix})"
    return d.choice(f"{x} @ {matrix}", f"F.linear({x}, weight={matrix}.t())", einsum)


@_layer
def attention(d: Draft, x: str) -> str | None:
    shape = d.shape(x)
    if len(shape) == 4 and max(shape) <= 16:
        return f"F.scaled_dot_product_attention({x}, {x}, {x}, is_causal={d.flag()})"
    if len(shape) != 3 or max(shape) > 16:
        return None
    if d.flag():
        return f"F.scaled_dot_product_attention({x}, {x}, {x}, is_causal={d.flag()})"
    module = f"nn.MultiheadAttention({shape[2]}, {_divisor(d, shape[2])}, batch_first=True)"
    return f"{d.attribute(module)}({x}, {x}, {x}, need_weights={d.flag()})[0]"


TORCHAO_LAYERS = ("linear", "conv", "conv_block", "residual", "add", "mul")
"""The layers on which the FX flow and torchao agree, up to rank 4."""

FX_LAYERS = (
    *TORCHAO_LAYERS,
    *(
        "batch_norm",
        "shared",
        "cat",
        "max_pool",
        "avg_pool",
        "adaptive_avg_pool",
        "mean",
        "resize",
        "matmul",
    ),
    *("relu", "hardtanh", "clamp", "squash", "leak", "gate", "dropout", "by_number"),
    *("flatten", "transpose", "reshape", "select", "norm", "adaptive_max_pool"),
)
"""The layers, in the spellings that FX recognises, on which "qnnpack" equals the FX flow."""
