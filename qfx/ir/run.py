"""Running a graph node by node: the one interpreter behind calibration, checks and reports."""

from collections.abc import Callable, Sequence

from torch.fx import GraphModule, Interpreter, Node

from qfx.ir import private
from qfx.ir.types import Function, Runtime

Step = Callable[[Node, Sequence[Runtime], Function], Runtime]
"""Given a node, its positional arguments and `compute`, it returns the node's result.

`compute(*args)` is the node's own. A placeholder has one argument, its input.
"""


def plain(node: Node, args: Sequence[Runtime], compute: Function) -> Runtime:
    return compute(*args)


def run(graph: GraphModule, inputs: Sequence[Runtime], step: Step = plain) -> Runtime:
    """The graph's flat outputs for its flat inputs. Each result is freed after its last reader."""
    return _Stepper(graph, step).run(*inputs, enable_io_processing=False)


class Interpreted(GraphModule):
    """A graph that is seldom called, and for which no code is generated, as that takes long."""

    def recompile(self) -> Runtime:
        return None

    def forward(self, *inputs: Runtime) -> Runtime:
        return run(self, inputs)


class _Stepper(Interpreter):
    def __init__(self, graph: GraphModule, step: Step) -> None:
        super().__init__(graph)
        self.step, self.extra_traceback = step, False

    def run_node(self, node: Node) -> Runtime:
        if node.op == "output":
            return super().run_node(node)
        if node.op == "placeholder":
            return self.step(node, [super().run_node(node)], lambda x: x)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        with private.running_node(self, node):
            return self.step(node, args, lambda *a: getattr(self, node.op)(node.target, a, kwargs))
