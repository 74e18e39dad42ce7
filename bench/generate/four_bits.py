"""Four-bit language models beside llm-compressor, AutoRound and llama.cpp: size, error and time.

    python -m bench.generate.four_bits FOLDER --peers PYTHON --llama-cpp BIN [--contenders …]

PYTHON has llmcompressor and gguf. Each contender writes its files in a process of its own, on one
thread. A process that cannot import qfx then loads and judges them. What FOLDER has is not redone.
"""

import argparse
import concurrent.futures
import functools
import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from bench.generate import llama_cpp

TOKENS, JUDGED, BLOCK = 128, 64, 64


def lines(split: str) -> list[str]:
    return Path(os.environ["QFX_DATA"], "wikitext", f"{split}.txt").read_text("utf-8").splitlines()


def float_model(name: str):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def with_qfx(target: str, effort: int, model, tokenizer, rows, folder: Path, _):
    import qfx

    batches = [{"input_ids": x} for x in rows.split(8)]
    in_float = ["lm_head", torch.nn.Embedding]  # As the peers have them.
    graph = qfx.quantize(model, batches, target=target, effort=effort, exclude=in_float)
    graph.save_pretrained(folder, verify=False)
    qfx.save(graph, folder / "graph.qfx")


def with_compressor(method: str, observer: str | None, model, tokenizer, rows, folder: Path, _):
    from compressed_tensors.quantization.quant_scheme import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQModifier

    torch.Tensor.pin_memory = lambda x: x  # Its AWQ pins memory, which needs a GPU.
    scheme = preset_name_to_scheme("NVFP4" if method == "nvfp4" else "W4A16_ASYM", ["Linear"])
    scheme.weights.group_size = 16 if method == "nvfp4" else BLOCK
    scheme.weights.observer = observer or scheme.weights.observer
    options = {"config_groups": {"all": scheme}, "ignore": ["lm_head"]}
    recipe = [AWQModifier(), QuantizationModifier(**options)] if method == "awq" else None
    data = Dataset.from_dict(
        {"input_ids": rows.tolist(), "attention_mask": (rows >= 0).long().tolist()}
    )
    sizes = {"max_seq_length": TOKENS, "num_calibration_samples": len(rows), "batch_size": 8}
    oneshot(
        model, processor=tokenizer, dataset=data, recipe=recipe or GPTQModifier(**options), **sizes
    )
    model.save_pretrained(folder, save_compressed=True)


def with_auto_round(model, tokenizer, rows, folder: Path, _):
    from auto_round import AutoRound

    sizes = {"nsamples": len(rows), "seqlen": TOKENS, "group_size": BLOCK, "device_map": "cpu"}
    tuner = AutoRound(model, tokenizer, dataset=list(rows.split(1)), **sizes)
    tuner.quantize_and_save(str(folder), format="llm_compressor")
    for file in list(folder.glob("*/*")):
        file.rename(folder / file.name)


def with_llama_cpp(kind: str, model, tokenizer, rows, folder: Path, programs: Path):
    folder.mkdir(exist_ok=True)
    llama_cpp.write(model.name_or_path, half := folder / "float.gguf")
    (text := folder / "text.txt").write_text("\n".join(lines("calibration")), "utf-8")
    matrix, one = folder / "matrix.gguf", ["-t", 1]
    llama_cpp.run(
        programs / "llama-imatrix", "-m", half, "-f", text, "-c", TOKENS, "-o", matrix, *one
    )
    options = ["--imatrix", matrix, "--token-embedding-type", "f16"]
    llama_cpp.run(programs / "llama-quantize", *options, half, folder / "model.gguf", kind, 1)


CONTENDERS = {
    "qfx": functools.partial(with_qfx, "gpu-w4", 1),
    "qfx-effort-2": functools.partial(with_qfx, "gpu-w4", 2),
    "gptq": functools.partial(with_compressor, "gptq", None),
    "gptq-imatrix": functools.partial(with_compressor, "gptq", "imatrix_mse"),
    "awq": functools.partial(with_compressor, "awq", None),
    "auto-round": with_auto_round,
    "llama.cpp-Q4_K_S": functools.partial(with_llama_cpp, "Q4_K_S"),
    "llama.cpp-IQ4_NL": functools.partial(with_llama_cpp, "IQ4_NL"),
    "qfx-nvfp4": functools.partial(with_qfx, "nvfp4", 1),
    "qfx-nvfp4-effort-2": functools.partial(with_qfx, "nvfp4", 2),
    "gptq-nvfp4": functools.partial(with_compressor, "nvfp4", None),
    "gptq-nvfp4-imatrix": functools.partial(with_compressor, "nvfp4", "nvfp4_expanded_imatrix"),
}


def seconds() -> float:
    own = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(x.ru_utime + x.ru_stime for x in own)


def write(contender: str, options: argparse.Namespace) -> dict:
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer("\n".join(lines("calibration")), return_tensors="pt").input_ids[0]
    rows, model = ids[: len(ids) // TOKENS * TOKENS].view(-1, TOKENS), float_model(options.model)
    start = seconds()
    CONTENDERS[contender](model, tokenizer, rows, options.folder / contender, options.llama_cpp)
    return {"seconds": seconds() - start}


@torch.no_grad()
def divergence(name: str, logits_of) -> float:
    tokenizer, exact, found = (
        transformers.AutoTokenizer.from_pretrained(name),
        float_model(name),
        [],
    )
    for line in lines("eval")[-JUDGED:]:
        ids = tokenizer(line, return_tensors="pt").input_ids[:, :TOKENS]
        a, b = (x[0].float().log_softmax(-1) for x in (exact(ids).logits, logits_of(ids)))
        found.append((a.exp() * (a - b)).sum(-1))
    return float(torch.cat(found).mean())


def judge(contender: str, options: argparse.Namespace) -> dict:
    """The size counts the layers inside the blocks. Every contender has the table in float."""
    sys.modules["qfx"], folder, model = None, options.folder / contender, float_model(options.model)
    count = sum(x.numel() for name, x in model.named_parameters() if "_proj." in name)
    if contender.startswith("llama.cpp"):
        size = llama_cpp.read_into(model, folder / "model.gguf")
    else:
        tensors = load_file(folder / "model.safetensors").items()
        # Scales count as float16, in which a server holds them.
        width = {name: 2 if x.dtype == torch.float32 else x.itemsize for name, x in tensors}
        size = sum(x.numel() * width[name] for name, x in tensors if "_proj." in name)
        dtype = (
            torch.bfloat16 if "nvfp4" in contender else torch.float32
        )  # It has no other for FP4.
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    return {"bits": 8 * size / count, "KL": divergence(options.model, lambda x: model(x).logits)}


def judge_graph(contender: str, options: argparse.Namespace) -> dict:
    import qfx

    graph = qfx.load(options.folder / contender / "graph.qfx")
    run = qfx.lower(graph, engine="openvino", precision="float32", verify=False)
    return {"graph": divergence(options.model, lambda x: run(input_ids=x).logits)}


def row(contender: str, options: argparse.Namespace) -> str:
    ours, found = contender.startswith("qfx"), {}
    for step in (write, judge, *[judge_graph] * ours):
        if not (file := options.folder / f"{contender}.{step.__name__}.json").exists():
            command = [sys.executable if ours else options.peers, "-m", __spec__.name]
            command += [options.folder, "--model", options.model, "--llama-cpp", options.llama_cpp]
            command += ["--contenders", contender, "--step", step.__name__]
            with file.with_suffix(".log").open("w") as log:
                environment = os.environ | {"OMP_NUM_THREADS": "1"}
                if subprocess.run(command, env=environment, stdout=log, stderr=log).returncode:
                    return f"| {contender} | failed: see {log.name} |"
        found |= json.loads(file.read_text())
    graph = f"{found['graph']:.4f}" if ours else ""
    return "| {} | {bits:.2f} | {KL:.4f} | {} | {seconds:.0f} |".format(contender, graph, **found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peers", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--llama-cpp", type=Path, default=Path(), metavar="BIN")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--jobs", type=int, default=torch.get_num_threads())
    parser.add_argument("--step", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.step:
        [contender] = options.contenders
        found = {x.__name__: x for x in (write, judge, judge_graph)}[options.step](
            contender, options
        )
        (options.folder / f"{contender}.{options.step}.json").write_text(json.dumps(found))
        return
    print("| | bits a weight | KL divergence | the graph's | CPU seconds |\n" + "| --- " * 5 + "|")
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        for line in pool.map(functools.partial(row, options=options), options.contenders):
            print(line, flush=True)


if __name__ == "__main__":
    main()
