"""Small models and measures that many tests share."""

import torch
from torch import nn

from qfx.ir.ops.experts import EXPERTS


class Function(nn.Module):
    """A function as a model. It is called with the given modules and tensors after its inputs."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.count = function, len(parts)
        for i, part in enumerate(parts):
            is_float = isinstance(part, torch.Tensor) and part.is_floating_point()
            setattr(self, f"part{i}", nn.Parameter(part) if is_float else part)

    def forward(self, *inputs):
        return self.function(*inputs, *(getattr(self, f"part{i}") for i in range(self.count)))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2)
        )
        self.conv = nn.Conv2d(8, 8, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(8)
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(8, 5)

    def forward(self, x):
        x = self.stem(x)
        out = self.norm(self.conv(x))
        out += x
        return self.fc(torch.flatten(self.pool(out.relu_()), 1))


def with_statistics(model):
    """In eval mode, with batch norms that are not the identity."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            for tensor in (module.weight, module.running_var):
                if tensor is not None:
                    nn.init.uniform_(tensor, 0.5, 1.5)
            for tensor in (module.bias, module.running_mean):
                if tensor is not None:
                    nn.init.normal_(tensor, std=0.2)
    return model.eval()


def residual():
    return with_statistics(Residual())


def images(count=3, batch=4, size=12):
    return [torch.randn(batch, 3, size, size) for _ in range(count)]


def sqnr(expected, actual):
    expected, actual = expected.detach().double(), actual.detach().double()
    assert expected.shape == actual.shape
    return float(10 * torch.log10(expected.square().sum() / (expected - actual).square().sum()))


def count(graph, op):
    return sum(node.target is op for node in graph.graph.nodes)


class Experts(nn.Module):
    """Each row takes two of the experts, of which the last is never chosen."""

    def __init__(self, width=64, inner=32, count=5):
        super().__init__()
        self.router, self.count = nn.Linear(width, count - 1), count
        self.up = nn.Parameter(torch.randn(count * inner, width) / width**0.5)
        self.down = nn.Parameter(torch.randn(count * width, inner) / inner**0.5)

    def forward(self, x):
        shares, chosen = self.router(x).softmax(-1).topk(2)
        inner = EXPERTS(x[:, None], self.up, chosen, self.count).relu()
        return (EXPERTS(inner, self.down, chosen, self.count) * shares[..., None]).sum(1)
