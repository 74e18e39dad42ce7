"""One contender of `bench.generate`. It answers each line of JSON on its input with another.

A peer's environment need not have qfx, so each library is imported only where it is used.
"""

import functools
import json
import os
import random
import statistics
import sys
import time
from pathlib import Path

PARAGRAPHS, TOKENS = 32, 128


class Clock:
    """A streamer that notes when each token comes. The prompt comes first."""

    def __init__(self) -> None:
        self.start, self.times = time.perf_counter(), []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Contender:
    def __init__(self, kind: str, bits: str, name: str, folder: str, data: str, threads: str):
        self.kind, self.bits, self.name, self.threads = kind, int(bits), name, int(threads)
        self.folder, self.data = Path(folder), Path(data)
        self.file, self.peers = self.folder / f"qfx-{bits}.qfx", self.folder / f"optimum-{bits}"

    @functools.cached_property
    def tokenizer(self):
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.name)

    @functools.cached_property
    def decodes(self) -> bool:
        from transformers import PretrainedConfig

        config = PretrainedConfig.get_config_dict(self.name)[0]
        return config["architectures"][0].endswith(("CausalLM", "LMHeadModel"))

    def original(self):
        import torch
        import transformers

        cls = transformers.AutoModelForCausalLM if self.decodes else transformers.AutoModel
        return cls.from_pretrained(self.name, dtype=torch.float32)

    def optimum(self):
        from optimum import intel

        return intel.OVModelForCausalLM if self.decodes else intel.OVModelForFeatureExtraction

    @functools.cached_property
    def model(self):
        threads = {"INFERENCE_NUM_THREADS": self.threads}
        if self.kind == "genai":
            import openvino_genai as genai

            if self.decodes:
                return genai.LLMPipeline(self.peers, "CPU", **threads)
            return genai.TextEmbeddingPipeline(self.peers, "CPU", **threads)
        if self.kind == "optimum":
            return self.optimum().from_pretrained(self.peers, ov_config=threads)
        if self.kind == "pytorch":
            return self.original()
        import qfx

        options = {"qfx-approximate": {"approximate": True}, "qfx-tuned": {"tune": True}}
        return qfx.lower(qfx.load(self.file), strict=True, **options.get(self.kind, {}))

    def paragraphs(self, split: str) -> list[str]:
        lines = (self.data / "wikitext" / f"{split}.txt").read_text("utf-8").splitlines()
        return lines[:PARAGRAPHS]

    def batches(self, split: str) -> list[dict]:
        options = {"return_tensors": "pt", "truncation": True, "max_length": TOKENS}
        return [dict(self.tokenizer(text, **options)) for text in self.paragraphs(split)]

    def convert(self, effort: int) -> None:
        """A file that is there already stays."""
        if self.kind == "llama.cpp" and not (path := self.folder / "llama.cpp-16.gguf").exists():
            from bench.generate import llama_cpp

            llama_cpp.write(self.name, path)
        elif self.kind == "qfx" and not self.file.exists():
            import qfx

            target = f"cpu-w{self.bits}" if self.decodes else "cpu"
            batches = self.batches("calibration")
            qfx.save(
                qfx.quantize(self.original(), batches, target=target, effort=min(effort, 1)),
                self.file,
            )
        elif self.kind == "optimum" and not self.peers.exists():
            import openvino
            from openvino_tokenizers import convert_tokenizer
            from optimum.intel import OVWeightQuantizationConfig

            options: dict = {"bits": self.bits}
            if self.bits == 4:
                options |= {"group_size": 64, "ratio": 1.0}
            if self.bits == 4 and effort == 2:
                options |= {"quant_method": "awq", "scale_estimation": True}
                options |= {"dataset": self.paragraphs("calibration"), "tokenizer": self.name}
            config = OVWeightQuantizationConfig(**options)
            small = self.optimum().from_pretrained(
                self.name, export=True, quantization_config=config
            )
            small.save_pretrained(self.peers)
            self.tokenizer.save_pretrained(self.peers)
            made = convert_tokenizer(self.tokenizer, with_detokenizer=self.decodes)
            parts = made if self.decodes else [made]
            for part, name in zip(parts, ("tokenizer", "detokenizer"), strict=False):
                openvino.save_model(part, self.peers / f"openvino_{name}.xml")

    def divergence(self) -> float:
        import torch

        found = []
        with torch.no_grad():
            batches = self.batches("eval")
            if not (path := self.folder / "float.pt").exists():
                original = self.original()
                torch.save([original(**batch).logits[0] for batch in batches], path)
            for batch, logits in zip(batches, torch.load(path, mmap=True), strict=True):
                expected = logits.log_softmax(-1)
                actual = self.model(**batch).logits[0].log_softmax(-1)
                found.append((expected.exp() * (expected - actual)).sum(-1))
        return float(torch.cat(found).mean())

    def generate(self, length: int, tokens: int) -> tuple[float, float]:
        """Seconds to the first token, and for each later one. The prompt is new, for caches."""
        model, ids = self.model, [[random.randrange(100, 10_000) for _ in range(length)]]
        lengths = {"max_new_tokens": tokens, "do_sample": False}
        if self.kind == "genai":
            import numpy as np
            import openvino

            prompt = openvino.Tensor(np.array(ids))
            metrics = model.generate(prompt, ignore_eos=True, **lengths).perf_metrics
            return metrics.get_ttft().mean / 1e3, metrics.get_tpot().mean / 1e3
        import torch

        ids, model.generation_config.eos_token_id = torch.tensor(ids), None
        model.generate(
            ids, attention_mask=torch.ones_like(ids), streamer=(clock := Clock()), **lengths
        )
        assert len(clock.times) == tokens + 1
        return clock.times[1] - clock.start, (clock.times[-1] - clock.times[1]) / (tokens - 1)

    def encode(self, texts: list[str]) -> list[float]:
        model, times = self.model, []
        if self.kind != "genai":
            import torch

            torch.set_grad_enabled(False)
            encode = functools.partial(self.tokenizer, return_tensors="pt")
        for text in texts:
            start = time.perf_counter()
            model.embed_query(text) if self.kind == "genai" else model(**encode(text))[0].mean(1)
            times.append(time.perf_counter() - start)
        if self.kind.startswith("qfx"):
            model.wait()  # A compile in the background would slow the next contender.
        return times

    def profile(self, length: int, tokens: int) -> dict[str, float]:
        """A token's time inside OpenVINO, in qfx around that, and in the loop."""
        import openvino

        from qfx.engines import Lowered

        self.generate(length, 4)
        spent: dict[str, list[float]] = {"infer": [], "step": []}

        def timed(function, *args, **kwargs):
            start = time.perf_counter()
            result = function(*args, **kwargs)
            spent[function.__name__].append(time.perf_counter() - start)
            return result

        for cls, name in ((openvino.InferRequest, "infer"), (Lowered, "step")):
            setattr(
                cls,
                name,
                functools.partialmethod(
                    lambda x, f, *a, **k: timed(f, x, *a, **k), getattr(cls, name)
                ),
            )
        whole = self.generate(length, tokens)[1]
        engine, ours = (statistics.mean(times[1:]) for times in spent.values())
        return {"OpenVINO": engine, "qfx": ours - engine, "the loop": whole - ours}

    def memory(self) -> float:
        """Resident megabytes now."""
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def main() -> None:
    answers = open(os.dup(1), "w")  # noqa: SIM115
    os.dup2(2, 1)  # What a library prints must not mix with the answers.
    contender = Contender(*sys.argv[1:])
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(contender, method)(*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main()
