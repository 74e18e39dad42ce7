"""Generation beside PyTorch, optimum-intel, OpenVINO GenAI and llama.cpp, at 8 and 4 bits.

    python -m bench.generate convert FOLDER --intel PYTHON --llama-cpp BIN [--model NAME]
    python -m bench.generate accuracy FOLDER …    KL divergence from the float model
    python -m bench.generate time FOLDER …        the table, with the divergences that FOLDER has
    python -m bench.generate sentences FOLDER …   an encoder's latency on sentences of mixed length
    python -m bench.generate profile FOLDER       where qfx spends each token's time

PYTHON has optimum-intel, openvino-genai and gguf, and BIN has llama.cpp's programs. Each contender
is a process of its own (`generate_worker.py`), and they take turns in each round.
"""

import argparse
import concurrent.futures
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch

from bench import data
from bench.generate import llama_cpp
from bench.speed.tables import cpu_name, gain

DECODER, ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
PROMPT, TOKENS, CONTEXT, SERVED = 32, 64, 2000, 2000
KINDS = ("qfx", "qfx-approximate", "optimum", "genai", "llama.cpp")
CONTENDERS = ["pytorch:32", *(f"{kind}:{bits}" for bits in (8, 4) for kind in KINDS)]
ENCODERS = ["pytorch:32", "qfx:8", "qfx-tuned:8", "optimum:8", "genai:8"]


class Worker:
    def __init__(self, contender: str, options: argparse.Namespace) -> None:
        kind, bits = contender.split(":")
        python = options.intel if kind in ("optimum", "genai", "llama.cpp") else sys.executable
        given = [kind, bits, options.model, options.folder, data.folder(), options.threads]
        command = [python, "-m", "bench.generate.worker", *map(str, given)]
        pipe = subprocess.PIPE
        env = os.environ | {"OMP_NUM_THREADS": str(options.threads)}
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=env)

    def __call__(self, *request: object) -> object:
        print(json.dumps(request), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            sys.exit(f"{' '.join(self.process.args)} failed.")
        return json.loads(line)


def once(contender: str, options: argparse.Namespace, *request: object) -> object:
    worker = Worker(contender, options)
    result = worker(*request)
    worker.process.communicate()
    return result


def convert(options: argparse.Namespace) -> None:
    options.folder.mkdir(parents=True, exist_ok=True)
    for contender in options.contenders:
        kind, bits = contender.split(":")
        if kind in ("qfx", "optimum", "llama.cpp"):
            once(contender, options, "convert", options.effort)
        if kind == "llama.cpp":
            llama_cpp.quantize(options.llama_cpp, options.folder, bits)


def accuracy(options: argparse.Namespace) -> None:
    """GenAI gives no logits. It runs optimum-intel's file, with the same rounding."""
    for contender in options.contenders:
        kind, bits = contender.split(":")
        if kind == "llama.cpp":
            text = data.folder() / "wikitext" / "eval.txt"
            found = llama_cpp.divergence(options.llama_cpp, options.folder, bits, text)
        elif kind not in ("pytorch", "genai"):
            found = once(contender, options, "divergence")
        else:
            continue
        (options.folder / f"{kind}-{bits}.divergence").write_text(f"{found:.4f}")
        print(contender, f"{found:.4f}", flush=True)


def timing(options: argparse.Namespace) -> None:
    def start(contender: str) -> object:
        kind, bits = contender.split(":")
        if kind == "llama.cpp":
            return llama_cpp.Runner(options.llama_cpp, options.folder, bits, options.threads)
        worker = Worker(contender, options)
        worker("generate", PROMPT, 4)
        return worker

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        workers = dict(zip(options.contenders, pool.map(start, options.contenders), strict=True))
    runs: dict[str, list] = {contender: [] for contender in workers}
    for _ in range(options.rounds):
        for contender, worker in workers.items():
            time.sleep(0.1)  # Engines' threads spin after a call.
            runs[contender].append(worker("generate", PROMPT, TOKENS))
    memory = {contender: worker("memory") for contender, worker in workers.items()}
    later: dict[str, list] = {x: [] for x in workers if x.split(":")[0] in options.far}
    for _ in range(options.far_rounds):
        for contender, times in later.items():
            times.append(workers[contender]("generate", CONTEXT, 32)[1] * 1e3)
    print(f"{options.model}, {cpu_name()}\n")
    columns = "bits", "file MB", "tokens a second", "its range", "first token, ms"
    columns += f"ms a token at {CONTEXT}", "resident MB", "KL divergence"
    columns += "speed over GenAI's", f"the same at {CONTEXT}"
    print(f"| | {' | '.join(columns)} |\n{'| --- ' * (len(columns) + 1)}|")
    for contender in workers:
        kind, bits = contender.split(":")
        firsts, steps = zip(*runs[contender], strict=True)
        far = f"{statistics.median(later[contender]):.1f}" if later.get(contender) else ""
        stem = {"genai": "optimum", "qfx-approximate": "qfx"}.get(kind, kind)
        files = [f"{stem}-{bits}.qfx", f"{stem}-{bits}.gguf", f"{stem}-{bits}/openvino_model.bin"]
        size = next((x for x in map(options.folder.joinpath, files) if x.exists()), None)
        divergence = options.folder / f"{kind.replace('genai', 'optimum')}-{bits}.divergence"
        cells = [
            kind,
            bits,
            f"{size.stat().st_size / 1e6:.0f}" if size else "",
            f"{1 / statistics.median(steps):.1f}",
            f"{1 / max(steps):.1f} to {1 / min(steps):.1f}",
            f"{statistics.median(firsts) * 1e3:.0f}",
            far,
            f"{memory[contender]:.0f}",
            divergence.read_text() if divergence.exists() else "",
            gain(steps, [step for _, step in runs.get(f"genai:{bits}", ())]),
            gain(later.get(contender, ()), later.get(f"genai:{bits}", ())),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def sentences(options: argparse.Namespace) -> None:
    """Each call has its tokenizer. Then the same again, after serving the calibration sentences."""
    options.folder.mkdir(parents=True, exist_ok=True)
    for contender in ("qfx:8", "optimum:8"):
        once(contender, options, "convert", options.effort)
    texts = data.sentences("eval")[0][:301]
    workers = {contender: Worker(contender, options) for contender in ENCODERS}
    first = {contender: worker("encode", texts[:1])[0] for contender, worker in workers.items()}

    def in_turns() -> dict[str, list]:
        times: dict[str, list] = {contender: [] for contender in workers}
        for start in range(1, len(texts), 50):
            for contender, worker in workers.items():
                time.sleep(0.1)
                times[contender] += worker("encode", texts[start : start + 50])
        return times

    fresh, others = in_turns(), (data.sentences("calibration")[0] * SERVED)[:SERVED]
    serving = {contender: worker("encode", others) for contender, worker in workers.items()}
    later = in_turns()
    columns = "first call, ms", "the next 300: median, worst", f"the next {SERVED}", "300 more"
    print(f"{options.model}, {cpu_name()}\n")
    print(f"| | {' | '.join(columns)} | resident MB |\n{'| --- ' * 6}|")
    for contender, worker in workers.items():
        spans = (times[contender] for times in (fresh, serving, later))
        cells = [f"{statistics.median(x) * 1e3:.1f}, {max(x) * 1e3:.1f}" for x in spans]
        cells = [contender, f"{first[contender] * 1e3:.0f}", *cells, f"{worker('memory'):.0f}"]
        print(f"| {' | '.join(cells)} |")


def profile(options: argparse.Namespace) -> None:
    for contender in (x for x in options.contenders if x.startswith("qfx")):
        parts = once(contender, options, "profile", PROMPT, TOKENS)
        print(contender, ", ".join(f"{name} {x * 1e3:.2f} ms" for name, x in parts.items()))


def main() -> None:
    commands = {f.__name__: f for f in (convert, accuracy, sentences, profile)} | {"time": timing}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=commands)
    parser.add_argument("folder", type=Path, help="for one model's converted files")
    parser.add_argument("--model")
    parser.add_argument("--intel", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--llama-cpp", type=Path, default=Path(), metavar="BIN")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument(
        "--far", nargs="*", default=[*KINDS[:2], "genai"], help=f"the kinds to time at {CONTEXT}"
    )
    parser.add_argument(
        "--effort", type=int, default=1, help="0 uses no data; 2 gives NNCF its AWQ"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--far-rounds", type=int, default=3)
    options = parser.parse_args()
    options.threads = torch.get_num_threads()
    options.model = options.model or (ENCODER if options.command == "sentences" else DECODER)
    commands[options.command](options)


if __name__ == "__main__":
    main()
