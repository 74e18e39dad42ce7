"""Peak memory while a large language model is quantized, lowered and exported.

    python -m bench.generate.large --layers 22 --dtype bfloat16 --target cpu-w4 --effort 0

The model is a Llama with random weights: 45 million in each layer, and 131 million besides. Memory
is what is resident beyond the imported libraries, and includes the model itself.
"""

import argparse
import ctypes
import logging
import tempfile
import time
from pathlib import Path

import torch
import transformers

import qfx
from bench.memory import peak, resident
from qfx.errors import progress


class Steps(logging.Handler):
    """Prints each step's peak when the next one starts."""

    def __init__(self, floor: int, size: int) -> None:
        super().__init__()
        self.floor, self.size, self.step, self.start = floor, size, "", 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if not record.args:  # Not one for each layer.
            self.begin(record.getMessage())

    def begin(self, step: str) -> None:
        ratio, seconds = (
            (peak() - self.floor) / self.size,
            time.process_time() - self.start,
        )
        if self.step:
            print(f"| {self.step} | {ratio:.2f} | {seconds:.0f} |", flush=True)
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts again.
        self.step, self.start = step, time.process_time()


def llama(layers: int, width: int, dtype: torch.dtype) -> torch.nn.Module:
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "vocab_size": 32000}
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(num_hidden_layers=layers, **sizes, **heads)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="bfloat16")
    parser.add_argument("--target", default="cpu-w8")
    parser.add_argument("--effort", type=int, default=0)
    parser.add_argument("--batches", type=int, default=1, help="of 128 tokens")
    parser.add_argument("--then", nargs="*", choices=("lower", "export"), default=[])
    options = parser.parse_args()
    data = [{"input_ids": x} for x in torch.randint(32000, (options.batches, 1, 128))]
    qfx.capture(torch.nn.Linear(2, 2), torch.ones(2, 2)), transformers.LlamaForCausalLM  # Imports.
    floor, model = resident(), llama(options.layers, 2048, getattr(torch, options.dtype))
    ctypes.CDLL(None).malloc_trim(0)
    size = sum(x.nbytes for x in model.parameters())
    print(f"{size / 1e9:.2f} GB in {options.dtype}, {options.target}, effort {options.effort}\n")
    print("| step | peak over the model's size | CPU seconds |\n| --- | --- | --- |")
    progress.addHandler(steps := Steps(floor, size))
    progress.setLevel(logging.INFO)
    graph = qfx.quantize(model, data, target=options.target, effort=options.effort)
    progress.removeHandler(steps)
    del model
    if "lower" in options.then:
        steps.begin("lower, and generate")
        qfx.lower(graph, strict=True).generate(data[0]["input_ids"][:, :4], max_new_tokens=4)
    if "export" in options.then:
        steps.begin("export")
        with tempfile.TemporaryDirectory() as folder:
            qfx.export(graph, Path(folder, "model.onnx"))
    steps.begin("")


if __name__ == "__main__":
    main()
