"""How pass time grows with a graph's size, and peak memory with the number of calibration images.

python -m bench.speed.scaling time
python -m bench.speed.scaling memory
"""

import argparse
import gc
import resource
import subprocess
import sys
import time
from collections.abc import Iterator

import torch
from torch import nn
from torch.fx import GraphModule

import qfx
from bench import data
from qfx.capturing.model import capture
from qfx.data.batches import Batches, Call
from qfx.drivers.recipes import Recipe
from qfx.ir.edit import add_constant, constant_of


class Block(nn.Module):
    """Eleven nodes, with the tensors that it reads."""

    def __init__(self) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(x + self.norm(self.conv(x)) * 0.01)


def chain(blocks: int, x: torch.Tensor) -> GraphModule:
    """One captured block, repeated, since `torch.export` takes minutes over so many."""
    graph = capture(Block(), Call((x,), {}), batch=False)
    first, *body, output = graph.graph.nodes
    last = body[-1]
    for index in range(1, blocks):
        copies = {first: last}
        for node in body:
            if (tensor := constant_of(node)) is not None:
                last = add_constant(output, f"block{index}.{node.target}", tensor.clone())
            else:
                with graph.graph.inserting_before(output):
                    last = graph.graph.node_copy(node, copies.__getitem__)
            last.meta["val"], copies[node] = node.meta["val"], last
    output.args = ([last],)
    graph.recompile()
    return graph


def pass_times(nodes: int) -> tuple[int, dict[str, float]]:
    """The graph's size, and each pass's CPU seconds with its verification."""
    x = torch.randn(2, 4, 4, 4)
    graph = chain(nodes // 11, x)
    size, seconds = len(graph.graph.nodes), {}
    gc.collect()
    for step in Recipe(qfx.get_target("cpu"), 1, True, None).steps(Batches(x, graph), ()):
        start = time.process_time()
        qfx.Pipeline([step]).in_place(graph)
        seconds[type(step).__name__] = time.process_time() - start
    return size, seconds | {"all": sum(seconds.values())}


def show_times(sizes: list[int]) -> None:
    pass_times(100)  # Imports and caches.
    results = dict(map(pass_times, sizes))
    print(f"| µs a node | {' | '.join(f'{size:,} nodes' for size in results)} |")
    print("| --- " * (len(results) + 1) + "|")
    for name in next(iter(results.values())):
        cells = (f"{seconds[name] / size * 1e6:.0f}" for size, seconds in results.items())
        print(f"| {name} | {' | '.join(cells)} |")


def peak_memory(count: int) -> int:
    """Of `quantize` on a generator that can be read only once, in kB."""
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    pictures = nn.functional.interpolate(data.images("calibration")[0], 128, mode="area")

    def batches() -> Iterator[torch.Tensor]:
        for start in range(0, count, 10):
            yield pictures[start % len(pictures) :][:10].roll(start // len(pictures), -1)

    qfx.quantize(model, batches())
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def show_memory() -> None:
    peaks = {}
    for count in (100, 1000):
        code = f"from bench.speed.scaling import peak_memory; print(peak_memory({count}))"
        peaks[count] = int(subprocess.check_output([sys.executable, "-c", code]))
        print(f"{count:>5} images: {peaks[count] / 1e3:.0f} MB, {peaks[count] / peaks[100]:.3f}×")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["time", "memory"])
    parser.add_argument("--nodes", type=int, nargs="+", default=[1000, 10_010])
    options = parser.parse_args()
    show_times(options.nodes) if options.what == "time" else show_memory()
