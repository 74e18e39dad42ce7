"""Calls of each core ATen overload, recorded while PyTorch runs its operator database's samples."""

import collections
import contextlib
import random

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bench.coverage.operators import Sample, quiet

MOST = 24
"""Calls of one overload. They are drawn with a fixed seed."""
_DTYPES = (torch.float32, torch.int64, torch.int32, torch.bool)
_WITH_BACKWARD = "adaptive_avg_pool2d avg_pool2d conv2d embedding group_norm layer_norm max_pool2d"


def overloads() -> dict[str, torch._ops.OpOverload]:
    names = [n[6:] for n in torch._C._dispatch_get_all_op_names() if n.startswith("aten::")]
    pairs = (name.partition(".")[::2] for name in sorted(names))
    ops = (getattr(getattr(torch.ops.aten, base), one or "default") for base, one in pairs)
    return {str(op): op for op in ops if torch.Tag.core in op.tags}


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[object, dict[str, Sample]] = collections.defaultdict(dict)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, leaves = kwargs or {}, tree_leaves((args, kwargs))
        dtypes = [
            getattr(x, "dtype", x) for x in leaves if isinstance(x, torch.Tensor | torch.dtype)
        ]
        dense = all(x.layout == torch.strided for x in leaves if torch.is_tensor(x))
        usual = dense and (set(dtypes) <= set(_DTYPES) or "fft" in str(func))
        if torch.Tag.core in func.tags and usual:
            sample = Sample(func, args, kwargs, str(func))
            self.calls[func].setdefault(repr(sample), sample)
        if func._can_decompose():
            with self:
                return func.decompose(*args, **kwargs)
        return func(*args, **kwargs)


def samples() -> dict[str, list[Sample]]:
    from torch.testing._internal.common_methods_invocations import op_db

    recorder = _Recorder()
    for op in op_db:
        dtype = next((x for x in _DTYPES if x in op.supported_dtypes("cpu")), None)
        grad = op.name.removeprefix("nn.functional.") in _WITH_BACKWARD.split()
        torch.manual_seed(0)
        with quiet():
            for x in list(op.sample_inputs("cpu", dtype, requires_grad=grad)) if dtype else ():
                with contextlib.suppress(Exception), torch.inference_mode(not grad), recorder:
                    result = op.op(x.input, *x.args, **x.kwargs)
                    if grad:
                        result.backward(torch.randn_like(result))
    found = {}
    for name, op in overloads().items():
        calls = list(recorder.calls[op].values()) or _unreached(name, op)
        random.Random(0).shuffle(calls)
        calls = [x for x in calls[: 8 * MOST] if x.expected is not None and not x.is_empty]
        found[name] = calls[:MOST]
    return found


def _unreached(name: str, op: torch._ops.OpOverload) -> list[Sample]:
    """Calls of the overloads that no sample comes to."""
    torch.manual_seed(0)
    x, n, channels = torch.randn(2, 4, 6), torch.randint(-99, 99, (4, 5)), torch.rand(4, 4)
    bags = channels, torch.tensor([3, 0, 1, 1, 2]), torch.tensor([0, 2, 2]), False
    calls = {
        "_embedding_bag.default": [(*bags, mode) for mode in range(3)],
        "_native_batch_norm_legit_no_training.default": [(x, *channels, 0.1, 1e-5)],
        **{f"bitwise_{f}.Scalar": [(n, 21), (n > 0, True)] for f in ("and", "or", "xor")},
        "atan2.out": [(x, x.flip(0))],
        "col2im.default": [(x, [3, 4], [2, 2], [1, 1], [0, 0], [1, 1])],
        "copy.default": [(x, -x), (x, n[:, :1])],
        "div.Scalar_mode": [(x, 0.3), (n, -7)],
        "fmod.Scalar": [(x, 0.3), (n, -7)],
        "pow.Scalar": [(2.5, x)],
        "randperm.default": [(5,)],
        **{f"sym_{f}.default": [(x,)] for f in ("is_contiguous", "numel", "storage_offset")},
        **{f"sym_{f}.int": [(x, 1)] for f in ("size", "stride")},
    }.get(name.removeprefix("aten."), [])
    options = [{"rounding_mode": x} for x in ("floor", "trunc")] if "mode" in name else [{}]
    function = {
        "aten._embedding_bag.default": lambda *args: op(*args)[0],  # The rest is for training.
        "aten.atan2.out": lambda a, b: op(a, b, out=torch.empty_like(a)),
    }.get(name, op)
    return [Sample(function, args, kwargs, name) for args in calls for kwargs in options]
