"""A saved decoder in each GenAI library's folder, judged in a process that cannot import qfx.

    python -m bench.generate.folders FILE.qfx --intel PYTHON [--model NAME]

PYTHON has openvino-genai. That library gives no logits, so its OpenVINO runs the folder's model
for the divergence, and its pipeline generates.
"""

import argparse
import json
import subprocess
import sys
import tempfile

import numpy as np
import torch

from bench.generate.four_bits import divergence

PROMPT, COUNT = list(range(1000, 1032)), 32


def on_openvino(folder: str):
    import openvino
    import openvino_genai

    exact = {"INFERENCE_PRECISION_HINT": "f32"}
    model = openvino.Core().compile_model(f"{folder}/openvino_model.xml", "CPU", exact)

    def logits(ids: torch.Tensor) -> torch.Tensor:
        ones = np.ones(ids.shape, np.int64)
        given = {
            "input_ids": ids.numpy(),
            "attention_mask": ones,
            "position_ids": ones.cumsum(1) - 1,
        }
        found = model.create_infer_request().infer(given | {"beam_idx": np.zeros(1, np.int32)})
        return torch.from_numpy(found["logits"])

    pipeline, prompt = openvino_genai.LLMPipeline(folder, "CPU", **exact), np.array([PROMPT])
    return logits, pipeline.generate(openvino.Tensor(prompt), max_new_tokens=COUNT).tokens[0]


def on_onnxruntime(folder: str):
    import onnxruntime_genai as genai

    model = genai.Model(folder)

    def started(ids: list[int]):
        (options := genai.GeneratorParams(model)).set_search_options(max_length=len(ids) + COUNT)
        (generator := genai.Generator(model, options)).append_tokens(ids)
        return generator

    def logits(ids: torch.Tensor) -> torch.Tensor:
        return torch.tensor(started(ids[0].tolist()).get_output("logits"))

    generator = started(PROMPT)
    while not generator.is_done():
        generator.generate_next_token()
    return logits, generator.get_sequence(0).tolist()[len(PROMPT) :]


LIBRARIES = {"openvino-genai": on_openvino, "onnxruntime-genai": on_onnxruntime}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--intel", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--here", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        sys.modules["qfx"] = None
        logits, tokens = LIBRARIES[options.here](options.file)
        print(f"\n{json.dumps([divergence(options.model, logits), tokens])}")
        return
    import qfx

    graph = qfx.load(options.file)
    fast = qfx.lower(graph, engine="openvino", precision="float32")
    own = fast.generate(torch.tensor([PROMPT]), max_new_tokens=COUNT)[0, len(PROMPT) :].tolist()
    print("| | KL divergence | the graph's tokens |\n| --- | --- | --- |")
    for name, python in zip(LIBRARIES, (options.intel, sys.executable), strict=True):
        with tempfile.TemporaryDirectory() as folder:
            qfx.export(graph, folder, format=name)
            command = [
                python,
                "-m",
                __spec__.name,
                folder,
                "--model",
                options.model,
                "--here",
                name,
            ]
            found, tokens = json.loads(subprocess.check_output(command).splitlines()[-1])
        same = sum(a == b for a, b in zip(own, tokens, strict=False))
        print(f"| {name} | {found:.4f} | {same} of {len(own)} |", flush=True)


if __name__ == "__main__":
    main()
