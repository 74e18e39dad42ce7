"""Each private name of PyTorch's still does what qfx uses it for."""

import pytest
import torch
from torch import nn
from torch.fx import Interpreter, symbolic_trace
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from qfx.ir import private

aten = torch.ops.aten


def test_autocast_is_seen_and_turned_off():
    x, mode = torch.ones(2, 2), private.enter_autocast("cpu")
    try:
        assert private.any_autocast() and (x @ x).dtype == torch.bfloat16
        with private.no_autocast():
            assert (x @ x).dtype == torch.float32
    finally:
        private.exit_autocast(mode)
    assert not private.any_autocast()


def test_gradients_are_turned_off():
    with torch.enable_grad():
        private.set_grad_enabled(False)
        assert not torch.is_grad_enabled()


@pytest.mark.parametrize("check", [private.assume, lambda x: private.assert_async(torch.tensor(x))])
def test_checks_raise_only_on_what_is_false(check):
    check(True)
    with pytest.raises(RuntimeError):
        check(False)


def test_ops_are_listed_with_their_schemas_kernels_and_decompositions():
    assert "aten::add.Tensor" in private.all_op_names() and private.has_kernel("aten::add.Tensor")
    assert private.schema(aten.add.Tensor) in private.schemas_named("aten::add")
    assert private.schema(len) is None and aten.silu.default in private.decomposition_table
    assert (
        isinstance(aten.add.Tensor, private.OpOverload)
        and private.name_of(aten.add.Tensor) == "add"
    )
    assert isinstance(torch.ops.higher_order.cond, private.HigherOrderOperator)
    assert torch.ops.quantized_decomposed.quantize_per_tensor.default


def test_fake_tensors_have_shapes_and_no_data():
    with private.FakeTensorMode(shape_env=ShapeEnv()), private.enable_python_dispatcher():
        assert isinstance(y := torch.ones(2, 3).mT, private.FakeTensor) and y.shape == (3, 2)
    with private.FakeTensorMode():
        with pytest.raises(private.DataDependentOutputException):
            torch.ones(2).sum().item()
        with pytest.raises(private.DynamicOutputShapeException):
            torch.ones(2).nonzero()


def test_a_dispatch_mode_sees_each_op():
    class Naming(private.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            raise LookupError(op.name())

    with pytest.raises(LookupError, match="aten::ones"), Naming():
        torch.ones(1)


def test_trees_are_taken_apart_and_put_together():
    leaves, shape = private.tree_flatten(tree := {"a": [1, "b"]})
    assert private.tree_unflatten(leaves, shape) == tree and private.tree_leaves(tree) == [1, "b"]
    assert private.tree_map(str, tree) == private.tree_map_only(int, str, tree) == {"a": ["1", "b"]}


def test_a_tensors_views_versions_and_memory():
    x = torch.arange(4, dtype=torch.uint8)
    assert private.is_view(x[1:]) and not private.is_view(x)
    assert private.version_of(x) + 1 == private.version_of(x.add_(1))
    assert private.storage_at(x.data_ptr(), x.device, 4).tolist() == [1, 2, 3, 4]
    kind = type("Kind", (torch.Tensor,), {"__torch_dispatch__": classmethod(lambda *_: None)})
    assert private.wrapper_subclass(kind, (2, 3)).shape == (2, 3)


def test_a_modules_members_hooks_and_wrapper():
    norm = nn.BatchNorm1d(2).eval()
    parameters, buffers, children = private.members_of(norm)
    assert parameters["bias"] is norm.bias and buffers["running_var"] is norm.running_var
    assert not children and private.uncompiled(torch.compile(norm)) is norm
    norm.register_forward_pre_hook(lambda *_: 1 / 0), norm.register_forward_hook(lambda *_: 1 / 0)
    assert private.has_hooks(norm)
    private.clear_hooks(norm)
    assert norm(torch.ones(1, 2)).shape == (1, 2) and not private.has_hooks(norm)


def test_a_compiled_module_tells_its_backend_and_options():
    compiled = torch.compile(relu := nn.ReLU(), backend="qfx", options={"threads": 1})
    assert private.backend_of(compiled) == ("qfx", {"threads": 1})
    assert getattr(compiled, private.WRAPPED) is relu


def test_a_graph_its_code_generator_and_its_running_node():
    graph = symbolic_trace(nn.ReLU())
    assert private.graph_in(graph) is graph.graph and private.graph_in(nn.ReLU()) is None
    graph.graph.set_codegen(codegen := torch.fx.CodeGen())
    assert private.codegen_of(graph.graph) is codegen
    (node := graph.graph.output_node()).meta["stack_trace"] = "here"
    with torch.fx.traceback.preserve_node_meta(), private.running_node(Interpreter(graph), node):
        assert torch.fx.traceback.get_current_meta()["stack_trace"] == "here"


def test_what_pytorch_knows_of_this_machine():
    options = None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1
    assert private.conv_backend(torch.ones(1, 1, 4, 4), torch.ones(1, 1, 3, 3), *options).name
    assert isinstance(private.has_vnni(), bool) and "triton" in private.triton_cache_dir(0)
    assert callable(private.inductor().standalone_compile)


@pytest.mark.parametrize(
    "kind, item",
    [("DTYPE", torch.int8), ("LAYOUT", torch.strided), ("MEMORY_FORMAT", torch.channels_last)],
)
def test_a_pt2_files_numbers_are_named(kind, item):
    assert item in private.pt2_enums(kind).values()
