"""A language model's weights in 8 and 4 bits, beside NNCF: size, KL divergence and time.

    python -m bench.generate.weights

Each contender runs in a process of its own, from the loaded model to its first result on OpenVINO.
"""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from torch import nn

from bench import data
from bench.memory import peak
from bench.speed.contenders import Made
from bench.speed.tables import cpu_name

PARAGRAPHS, TOKENS = 32, 128


class NextToken(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, use_cache=False).logits


def paragraphs(name: str, split: str) -> list[torch.Tensor]:
    from transformers import AutoTokenizer

    lines = (data.folder() / "wikitext" / f"{split}.txt").read_text("utf-8").splitlines()
    encode = functools.partial(AutoTokenizer.from_pretrained(name), return_tensors="pt")
    return [encode(x, truncation=True, max_length=TOKENS).input_ids for x in lines[:PARAGRAPHS]]


def with_qfx(target: str, effort: int, model: nn.Module, texts: list, folder: Path) -> Made:
    import qfx

    graph = qfx.quantize(model, texts, target=target, effort=effort)
    return qfx.lower(graph, strict=True), lambda: qfx.save(graph, folder / "model.qfx")


def with_nncf(mode: str, recover: bool, model: nn.Module, texts: list, folder: Path) -> Made:
    import nncf
    import openvino

    converted = openvino.convert_model(model, example_input=texts[0], input=[[1, -1]])
    options: dict = {"group_size": 64} if mode.startswith("int4") else {}
    if recover:
        dataset = nncf.Dataset(texts, lambda x: [x.numpy()])
        options |= {"dataset": dataset, "subset_size": len(texts)}
        options |= {"awq": True, "scale_estimation": True}
    small = nncf.compress_weights(converted, mode=nncf.CompressWeightsMode(mode), **options)
    # As for qfx, so that only the weights' rounding is measured.
    exact = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    compiled = openvino.Core().compile_model(small, "CPU", exact)
    save = functools.partial(openvino.save_model, small, folder / "model.xml")
    return lambda x: torch.from_numpy(compiled(x.numpy())[0]), save


CONTENDERS = {
    "NNCF int8": functools.partial(with_nncf, "int8_asym", False),
    "cpu-w8, effort 0": functools.partial(with_qfx, "cpu-w8", 0),
    "cpu-w8": functools.partial(with_qfx, "cpu-w8", 1),
    "NNCF int4": functools.partial(with_nncf, "int4_asym", False),
    "NNCF int4, AWQ and scale estimation": functools.partial(with_nncf, "int4_asym", True),
    "cpu-w4, effort 0": functools.partial(with_qfx, "cpu-w4", 0),
    "cpu-w4": functools.partial(with_qfx, "cpu-w4", 1),
}


def measure(name: str, contender: str) -> list[float]:
    """The cells of one row."""
    from transformers import AutoModelForCausalLM

    model = NextToken(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)).eval()
    calibration, held_out = paragraphs(name, "calibration"), paragraphs(name, "eval")
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        run, save = CONTENDERS[contender](model, calibration, Path(folder))
        run(calibration[0])
        seconds, memory = time.process_time() - start, peak()
        save()
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
    divergences, losses = [], []
    for x in held_out:
        expected, actual = (f(x)[0].log_softmax(-1) for f in (model, run))
        divergences.append((expected.exp() * (expected - actual)).sum(-1))
        losses.append((expected - actual)[:-1].gather(1, x[0, 1:, None]))
    quality = float(torch.cat(divergences).mean()), float(torch.cat(losses).mean().exp())
    return [size / 1e6, *quality, seconds, memory / 1e6]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    if options.here:
        print(f"\n{json.dumps(measure(options.model, *options.contenders))}")
        return
    print(f"{cpu_name()}\n")
    print(
        "| | file MB | KL divergence | perplexity over float | CPU seconds to a model | peak MB |"
    )
    print("| --- " * 6 + "|")
    for contender in options.contenders:
        command = [
            sys.executable,
            "-m",
            "bench.generate.weights",
            "--here",
            "--model",
            options.model,
        ]
        output = subprocess.check_output([*command, "--contenders", contender], text=True)
        row = "| {} | {:.2f} | {:.4f} | {:.3f} | {:.0f} | {:.0f} |"
        print(row.format(contender, *json.loads(output.splitlines()[-1])), flush=True)


if __name__ == "__main__":
    main()
