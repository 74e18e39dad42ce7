"""Generation on the triton engine, for Llamas with random weights.

    python -m bench.gpu.generate {1b,8b} [--target gpu-w4]

On a GPU it is timed beside transformers' compiled static cache. With TRITON_INTERPRET=1 it counts
the kernels and bytes of one step, from models of one and two layers and a part of the vocabulary.
"""

import argparse
import collections
import copy
import dataclasses
import functools
import statistics

import torch
import transformers

import qfx
from qfx.engines import one_token
from qfx.engines.timing import interleaved
from qfx.engines.triton import ops
from qfx.engines.triton.gpu import Gpu
from qfx.engines.triton.programs import fused_graph
from qfx.ir.edit import value_of
from qfx.ir.roles import role_of

SIZES = {"1b": (2048, 8192, 16), "8b": (4096, 14336, 32)}
WORDS, PART, TOKENS, CONTEXTS = 128_256, 128, 64, (32, 2000)


def llama(name: str, words: int = WORDS, layers: int | None = None) -> torch.nn.Module:
    width, inner, own = SIZES[name]
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers or own}
    config = transformers.LlamaConfig(
        **sizes,
        vocab_size=words,
        num_key_value_heads=8,
        max_position_embeddings=4096,
        eos_token_id=None,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def quantized(model: torch.nn.Module, name: str) -> torch.nn.Module:
    """A search for the best scales would not change the speed."""
    target = qfx.get_target(name)
    plain = dataclasses.replace(
        target, weight=dataclasses.replace(target.weight, observer="minmax")
    )
    return qfx.quantize(model, {"input_ids": torch.randint(1000, (2, 4))}, target=plain, effort=0)


def timed(name: str, target: str) -> None:
    with torch.device("cuda"):
        model = llama(name)
    fast, options = (
        qfx.lower(quantized(model, target)),
        {"max_new_tokens": TOKENS, "do_sample": False},
    )
    for context in CONTEXTS:
        ids = torch.randint(1000, (1, context), device="cuda")
        peer = functools.partial(
            copy.copy(model).generate, ids, cache_implementation="static", **options
        )
        calls = {
            "qfx": lambda ids=ids: fast.generate(ids, **options).cpu(),
            "peer": lambda peer=peer: peer().cpu(),
        }
        for call in [*calls.values()] * 3:
            call()
        times = interleaved(calls, rounds=5)
        ratio = statistics.median(map(float.__truediv__, times["peer"], times["qfx"]))
        print(f"{context}: {TOKENS / statistics.median(times['qfx']):.0f} a second, {ratio:.2f}×")


def counts_of(name: str, target: str, layers: int) -> collections.Counter[str]:
    graph = qfx.lower(quantized(llama(name, WORDS // PART, layers), target)).graph
    step = one_token.step_of(graph, len(graph.signature.state), device := torch.device("cpu"))
    nodes = fused_graph(step, Gpu.of(device), torch.float16).graph.nodes
    kernels = [x for x in nodes if x.target in ops.JOBS]
    sizes = [
        sum(value_of(x).nbytes for x in kernel.all_input_nodes if x.op == "get_attr")
        for kernel in kernels
    ]
    state = graph.signature.inputs[-2 * layers :]
    return collections.Counter(
        {
            "kernels of qfx's": len(kernels),
            "products in attention": sum(role_of(x) in ("matmul", "attention") for x in nodes),
            "bytes of weights": sum(sizes[:-1]) + sizes[-1] * PART,
            "bytes of cache for each token": sum(
                x.shape[1] * x.shape[3] * x.dtype.itemsize for x in state
            ),
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=SIZES)
    parser.add_argument("--target", default="gpu-w4")
    options = parser.parse_args()
    if torch.cuda.is_available():
        timed(options.model, options.target)
        return
    one, two = (counts_of(options.model, options.target, layers) for layers in (1, 2))
    for what, count in one.items():
        print(f"{count + (two[what] - count) * (SIZES[options.model][2] - 1):,} {what}")


if __name__ == "__main__":
    with torch.no_grad():
        main()
