"""llama.cpp for `bench.generate`: a Llama's GGUF file, and its own programs to measure it with."""

import json
import re
import subprocess
import time
from pathlib import Path

_TYPES = {"8": "Q8_0", "4": "Q4_0"}


def write(name: str, path: Path) -> None:
    """In float16. Its packages do not ship llama.cpp's own converter."""
    import gguf
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config, tokenizer = model.config, AutoTokenizer.from_pretrained(name)
    if config.model_type != "llama" or "SmolLM" not in name:
        raise SystemExit("Only SmolLM is converted. Put another's llama.cpp-16.gguf in the folder.")
    file = gguf.GGUFWriter(path, "llama")
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_block_count(config.num_hidden_layers)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_rope_freq_base(config.rope_parameters["rope_theta"])
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    file.add_token_merges([" ".join(pair) for pair in merges])
    file.add_bos_token_id(config.bos_token_id)
    file.add_eos_token_id(config.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, x in model.named_parameters():
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # It rotates neighbouring channels.
            x = x.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored = x.detach().half() if x.ndim == 2 else x.detach()
        file.add_tensor(names.get_name(key, try_suffixes=(".weight",)), stored.numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def read_into(model, path: Path) -> int:
    """Give a model the reals of a file's layers, and return those layers' bytes."""
    import gguf
    import torch

    config, size = model.config, 0
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    stored = {x.name: x for x in gguf.GGUFReader(path).tensors}
    for key, weight in (item for item in model.named_parameters() if "_proj." in item[0]):
        own = stored[names.get_name(key, try_suffixes=(".weight",))]
        x, size = torch.tensor(gguf.dequantize(own.data, own.tensor_type)), size + own.n_bytes
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            x = x.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        weight.data = x
    return int(size)


def _file(folder: Path, bits: str) -> Path:
    return folder / f"llama.cpp-{bits}.gguf"


def run(*command: object) -> str:
    run = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if run.returncode:
        raise SystemExit(run.stderr[-2000:])
    return run.stdout + run.stderr


def quantize(programs: Path, folder: Path, bits: str) -> None:
    run(programs / "llama-quantize", _file(folder, "16"), _file(folder, bits), _TYPES[bits])


def divergence(programs: Path, folder: Path, bits: str, text: Path) -> float:
    """By its own method: from its float16 file, on the second halves of 32 runs of 128 tokens."""
    command = [programs / "llama-perplexity", "-c", 128, "--chunks", 32, "-f", text]
    command += ["--kl-divergence-base", base := folder / "llama.cpp.logits"]
    if not base.exists():
        run(*command, "-m", _file(folder, "16"))
    report = run(*command, "-m", _file(folder, bits), "--kl-divergence")
    return float(re.search(r"Mean +KLD: +([\d.]+)", report)[1])


class Runner:
    """Answers as a worker does, from `llama-bench`, which samples no token."""

    def __init__(self, programs: Path, folder: Path, bits: str, threads: int) -> None:
        self.command = [programs / "llama-bench", "-m", _file(folder, bits), "-t", threads]

    def __call__(self, request: str, prompt: int = 0, tokens: int = 0) -> object:
        if request == "memory":
            return self._memory()
        first = self._seconds("-p", prompt, "-n", 0) if prompt <= 512 else None
        return first, self._seconds("-p", 0, "-d", prompt, "-n", tokens) / tokens

    def _start(self, *options: object) -> subprocess.Popen:
        command = map(str, [*self.command, *options, "-r", 1, "-o", "json"])
        return subprocess.Popen([*command], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)

    def _memory(self) -> float:
        """Its peak in megabytes. `getrusage` would count this process's from before the fork."""
        process, peaks = self._start("-p", 0, "-d", 32, "-n", 64), []
        while process.poll() is None:
            peaks += re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            time.sleep(0.02)
        return int(peaks[-1]) * 1024 / 1e6

    def _seconds(self, *options: object) -> float:
        [result] = json.loads(self._start(*options).communicate()[0])
        return result["avg_ns"] / 1e9
