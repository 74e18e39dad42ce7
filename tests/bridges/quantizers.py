"""torchao's quantizers, and one of a user's own that has every kind of spec."""

import dataclasses

import torch
from hypothesis import strategies as st
from torchao.quantization import pt2e
from torchao.quantization.pt2e import quantizer as ao
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as inductor
from torchao.testing.pt2e import _xnnpack_quantizer as xnn

aten = torch.ops.aten
KEY = "quantization_annotation"
LAYERS = (aten.conv1d.default, aten.conv2d.default, aten.linear.default)
TIED = (aten.cat.default, aten.add.Tensor, aten.add_.Tensor, aten.max_pool2d.default)


def xnnpack(**options):
    return xnn.XNNPACKQuantizer().set_global(xnn.get_symmetric_quantization_config(**options))


def x86(**options):
    config = inductor.get_default_x86_inductor_quantization_config(**options)
    return inductor.X86InductorQuantizer().set_global(config)


def composed():
    dynamic = xnn.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=True)
    linear = xnn.XNNPACKQuantizer().set_module_type(torch.nn.Linear, dynamic)
    return ao.ComposableQuantizer([linear, xnnpack()])


def product(observers):
    scale = observers[0].calculate_qparams()[0] * observers[1].calculate_qparams()[0]
    return scale, torch.zeros_like(scale, dtype=torch.int64)


@dataclasses.dataclass
class Own(ao.Quantizer):
    """With only `symmetric` set, it has the form of torch_migraphx's."""

    observer: type = pt2e.HistogramObserver
    symmetric: bool = True
    per_channel: bool = True
    outputs: bool = False
    derived: bool = False
    shared: bool = False
    fixed: bool = False
    implicit: bool = True

    def annotate(self, model):
        symmetric = torch.per_tensor_symmetric
        scheme = symmetric if self.symmetric else torch.per_tensor_affine
        x = ao.QuantizationSpec(torch.int8, self.observer, -128, 127, scheme)
        weight = ao.QuantizationSpec(torch.int8, pt2e.MinMaxObserver, -127, 127, symmetric)
        if self.per_channel:
            by_channel = (pt2e.PerChannelMinMaxObserver, -127, 127, torch.per_channel_symmetric, 0)
            weight = ao.QuantizationSpec(torch.int8, *by_channel)
        for node in model.graph.nodes:
            if KEY in node.meta:
                continue
            if node.target in LAYERS:
                inputs, output = (
                    {node.args[0]: x, node.args[1]: weight},
                    x if self.outputs else None,
                )
                if self.derived and node.args[2:] and node.args[2] is not None:
                    edges = [(node.args[0], node), (node.args[1], node)]
                    inputs[node.args[2]] = ao.DerivedQuantizationSpec(
                        edges, product, torch.int32, -(2**30), 2**30, weight.qscheme, weight.ch_axis
                    )
            elif node.target in TIED and self.shared:
                first, *others = node.all_input_nodes
                output = ao.SharedQuantizationSpec((first, node))
                inputs = {first: x} | dict.fromkeys(others, output)
            elif node.target in (aten.sigmoid.default, aten.tanh.default) and self.fixed:
                inputs = {node.args[0]: x}
                output = ao.FixedQParamsQuantizationSpec(
                    torch.uint8, 1 / 128, 128, 0, 255, torch.per_tensor_affine
                )
            else:
                continue
            node.meta[KEY] = ao.QuantizationAnnotation(inputs, output, self.implicit, True)
        return model

    def validate(self, model):
        pass


EVERY_SPEC = Own(outputs=True, derived=True, shared=True, fixed=True)
MAKERS = {
    "xnnpack": xnnpack,
    "xnnpack per channel": lambda: xnnpack(is_per_channel=True),
    "xnnpack dynamic": lambda: xnnpack(is_dynamic=True),
    "x86": x86,
    "x86 dynamic": lambda: x86(is_dynamic=True),
    "composed": composed,
    "operands": Own,
    "every spec": lambda: EVERY_SPEC,
}
_OBSERVERS = [pt2e.MinMaxObserver, pt2e.HistogramObserver, pt2e.MovingAverageMinMaxObserver]
DRAWN = st.sampled_from(list(MAKERS)) | st.builds(
    Own, st.sampled_from(_OBSERVERS), *[st.booleans()] * 7
)
