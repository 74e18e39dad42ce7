"""The resident memory that each further input shape adds to a lowered module.

usage: python -m bench.speed.shapes [--model NAME | --graph FILE] [--engine NAME ...]

Each engine gets a process of its own. Memory is read after glibc has returned what is free.
"""

import argparse
import ctypes
import gc
import mmap
import multiprocessing
import tempfile
import time
from pathlib import Path

import torch

import qfx

TOKENS = (32, 16, 24, 48, 64)  # The first four get programs, and the dynamic one serves the rest.


def sentences(tokens, batch=2):
    ids = torch.randint(
        1000, 2000, (batch, tokens), generator=torch.Generator().manual_seed(tokens)
    )
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def quantize(name, path):
    from transformers import AutoModel

    model = AutoModel.from_pretrained(name).eval()
    qfx.save(qfx.quantize(model, [sentences(n) for n in TOKENS[:2]], effort=0), path)


def resident_mb():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


def measure(path, engine):
    fast = qfx.lower(qfx.load(path), engine=engine)
    for tokens in TOKENS:
        before, start = resident_mb(), time.process_time()
        for _ in range(8):  # Enough for a program of its own.
            fast(**sentences(tokens))
        fast.wait()
        seconds, added = time.process_time() - start, resident_mb() - before
        print(f"| {engine} | {tokens} | {added:.0f} | {seconds:.1f} |", flush=True)
    for batch in (1, 2, 3):
        before, start = resident_mb(), time.process_time()
        for tokens in range(100, 1, -1):
            fast(**sentences(tokens, batch))
        seconds, added = time.process_time() - start, resident_mb() - before
        print(f"| {engine} | 99 lengths, batch {batch} | {added:.0f} | {seconds:.1f} |", flush=True)


def in_new_process(function, *args):
    process = multiprocessing.get_context("spawn").Process(target=function, args=args)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(process.exitcode)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--graph", type=Path, help="a .qfx file that keeps the quantized model")
    parser.add_argument("--engine", nargs="+", default=["openvino", "onnxruntime"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = options.graph or Path(folder, "model.qfx")
        if not path.exists():
            in_new_process(quantize, options.model, path)
        print("| engine | tokens | MB added | CPU seconds |")
        print("| --- | --- | --- | --- |", flush=True)
        for engine in options.engine:
            in_new_process(measure, path, engine)


if __name__ == "__main__":
    main()
