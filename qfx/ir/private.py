"""Every private name of PyTorch's that qfx uses. A new release may change any of them."""

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import TypeAlias

import torch
import torch.ao.quantization.fx._decomposed  # The only import that registers the Q/DQ ops.
from torch import Tensor, nn
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.fx import Graph, Interpreter
from torch.fx.graph import CodeGen
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

from qfx.ir.types import Handle, Runtime

__all__ = [
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "TorchDispatchMode",
    "decomposition_table",
    "enable_python_dispatcher",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

Op: TypeAlias = OpOverload[..., Runtime]  # type: ignore[explicit-any]
"""An ATen op with its overload, such as `aten.add.Tensor`."""

any_autocast, no_autocast = torch._C._is_any_autocast_enabled, torch._C._DisableAutocast
enter_autocast, exit_autocast = torch.amp._enter_autocast, torch.amp._exit_autocast
set_grad_enabled = torch._C._set_grad_enabled
assume, assert_async = torch._check, torch._assert_async
all_op_names, has_kernel = torch._C._dispatch_get_all_op_names, torch._C._dispatch_has_kernel
schemas_named = torch._C._jit_get_schemas_for_operator
conv_backend = torch._C._select_conv_backend
storage_at = torch._C._construct_storage_from_data_pointer
wrapper_subclass, is_view = Tensor._make_wrapper_subclass, Tensor._is_view
version_of = vars(torch._C.TensorBase)["_version"].__get__
WRAPPED = "_orig_mod"  # The module inside what `torch.compile` returns.
running_node = Interpreter._set_current_node


def schema(op: object) -> Handle:
    return getattr(op, "_schema", None)


def name_of(op: Op) -> str:
    """Without its namespace and its overload."""
    return op._opname


def codegen_of(graph: Graph) -> CodeGen:
    return graph._codegen


def graph_in(module: nn.Module) -> Graph | None:
    """A GraphModule's graph, which it lacks while it is being made."""
    return vars(module).get("_graph")


def members_of(module: nn.Module) -> tuple[dict[str, Handle], ...]:
    """The dicts that hold its own parameters, its buffers and its children."""
    return module._parameters, module._buffers, module._modules


def clear_hooks(module: nn.Module) -> None:
    module._forward_pre_hooks.clear()
    module._forward_hooks.clear()


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


def backend_of(compiled: Handle) -> tuple[str, Mapping[str, object]]:
    """The name and the options that `torch.compile` was given."""
    frames = importlib.import_module("torch._dynamo.eval_frame")
    backend = getattr(frames, "innermost_backend", frames.innermost_fn)(
        compiled.dynamo_ctx.callback
    )
    return getattr(backend, "compiler_name", ""), getattr(backend, "kwargs", {}).get("options", {})


def uncompiled(model: nn.Module) -> nn.Module:
    """The module that `torch.compile` wrapped, or else the module itself."""
    return getattr(model, WRAPPED, model)


def has_vnni() -> bool:
    if not hasattr(torch.cpu, "get_capabilities"):
        return torch.cpu._is_vnni_supported()
    return any(map(torch.cpu.get_capabilities().get, ("avx512_vnni", "avx_vnni")))


def pt2_enums(kind: str) -> Mapping[int, Runtime]:
    """From the numbers in a `.pt2` file to each "DTYPE", "LAYOUT" or "MEMORY_FORMAT"."""
    serialize = importlib.import_module("torch._export.serde.serialize")
    return getattr(serialize, f"_SERIALIZE_TO_TORCH_{kind}")


def inductor() -> ModuleType:
    return importlib.import_module("torch._inductor")


def triton_cache_dir(gpu: int) -> str:
    return importlib.import_module("torch._inductor.runtime.cache_dir_utils").triton_cache_dir(gpu)
