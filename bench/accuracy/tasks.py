"""Pretrained models that int8 can damage, each with its data and its own measure."""

import dataclasses
import functools
import io
import re
import subprocess
import wave
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers as hf
from torch import nn

from bench import data

Batches = list[dict[str, torch.Tensor]]
RATE = 16_000


@dataclasses.dataclass
class Task:
    """`judge` takes any module that stands in for the model, and `timed` is a batch to time."""

    model: nn.Module
    calibration: Batches
    measure: str
    judge: Callable[[Any], float]
    timed: dict[str, torch.Tensor]


def paragraphs(split: str) -> list[str]:
    return (data.folder() / "wikitext" / f"{split}.txt").read_text("utf-8").splitlines()


def decoder(name: str) -> Task:
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    encode = functools.partial(
        hf.AutoTokenizer.from_pretrained(name), return_tensors="pt", truncation=True, max_length=128
    )
    seen, unseen = ([dict(encode(x)) for x in paragraphs(s)[:32]] for s in ("calibration", "eval"))
    expected = functools.cache(lambda i: model(**unseen[i]).logits[0].log_softmax(-1))

    def divergence(fast: Any) -> float:
        actual = (fast(**batch).logits[0].log_softmax(-1) for batch in unseen)
        terms = [(expected(i).exp() * (expected(i) - y)).sum(-1) for i, y in enumerate(actual)]
        return float(torch.cat(terms).mean())

    timed = max(unseen, key=lambda batch: batch["input_ids"].numel())
    return Task(model, seen, "KL divergence", divergence, timed)


def _cosine(model: nn.Module, unseen: Batches, pool: Callable) -> Callable[[Any], float]:
    expected = functools.cache(lambda: torch.cat([pool(model(**x), x) for x in unseen]))

    def cosine(fast: Any) -> float:
        actual = torch.cat([pool(fast(**x), x) for x in unseen])
        return float(torch.cosine_similarity(expected(), actual).mean())

    return cosine


def sentence_encoder(name: str) -> Task:
    model, tokenizer = hf.AutoModel.from_pretrained(name), hf.AutoTokenizer.from_pretrained(name)
    seen, unseen = (
        [
            dict(tokenizer(texts[i : i + 8], padding=True, return_tensors="pt"))
            for i in range(0, 128, 8)
        ]
        for texts in (data.sentences(split)[0] for split in ("calibration", "eval"))
    )

    def mean(output: Any, batch: dict) -> torch.Tensor:
        return (output[0] * batch["attention_mask"][..., None]).sum(1)

    return Task(model, seen, "cosine", _cosine(model, unseen, mean), unseen[0])


def image_encoder(name: str) -> Task:
    model = hf.AutoModel.from_pretrained(name)
    seen, unseen = (
        [{"pixel_values": x} for x in data.images(split, step=step)[0].split(4)]
        for split, step in (("calibration", 3), ("eval", 12))
    )
    judge = _cosine(model, unseen, lambda output, _: output.pooler_output)
    return Task(model, seen, "cosine", judge, {"pixel_values": unseen[0]["pixel_values"][:1]})


def speech(split: str, count: int) -> list[tuple[str, np.ndarray]]:
    """Sentences of plain words, spoken by espeak-ng."""
    sentences = (x.strip() for text in paragraphs(split) for x in re.split(r" ?\. ", text))
    plain = [x for x in sentences if re.fullmatch(r"[A-Za-z ,]{50,130}", x)][:count]
    found = []
    for text in plain:
        command = ["espeak-ng", "--stdout", "-v", "en-us", "-s", "150", "--stdin"]
        with wave.open(io.BytesIO(subprocess.check_output(command, input=text.encode()))) as file:
            sound, rate = np.frombuffer(file.readframes(10**8), np.int16), file.getframerate()
        size = len(sound) * RATE // rate
        spectrum = np.fft.rfft(sound / 2**15)[: size // 2 + 1]
        found.append((text, (np.fft.irfft(spectrum, size) * RATE / rate).astype(np.float32)))
    return found


def word_error_rate(texts: list[str], heard: list[str]) -> float:
    """In percent."""
    errors = total = 0
    for pair in zip(texts, heard, strict=True):
        words, others = (re.findall(r"[a-z']+", text.lower()) for text in pair)
        costs = list(range(len(others) + 1))
        for i, word in enumerate(words, 1):
            before, costs = costs, [i]
            for j, other in enumerate(others):
                costs.append(min(before[j] + (word != other), before[j + 1] + 1, costs[j] + 1))
        errors, total = errors + costs[-1], total + len(words)
    return 100 * errors / total


def recognizer(name: str) -> Task:
    processor, whisper = hf.AutoProcessor.from_pretrained(name), "whisper" in name
    model = (hf.AutoModelForSpeechSeq2Seq if whisper else hf.AutoModelForCTC).from_pretrained(name)
    options = {"language": "en", "task": "transcribe", "max_new_tokens": 64}

    def heard(sound: np.ndarray) -> dict[str, torch.Tensor]:
        return dict(processor.feature_extractor(sound, sampling_rate=RATE, return_tensors="pt"))

    def with_answer(text: str, sound: np.ndarray) -> dict[str, torch.Tensor]:
        if not whisper:
            return heard(sound)
        processor.tokenizer.set_prefix_tokens("en", "transcribe", predict_timestamps=False)
        ids = processor.tokenizer(f" {text}.", return_tensors="pt").input_ids[:, :-1]
        return heard(sound) | {"decoder_input_ids": ids}

    def rate(fast: Any) -> float:
        inputs = (heard(sound) for _, sound in unseen)
        ids = (
            fast.generate(**x, **options) if whisper else fast(**x).logits.argmax(-1)
            for x in inputs
        )
        texts = [processor.batch_decode(x, skip_special_tokens=whisper)[0] for x in ids]
        return word_error_rate([text for text, _ in unseen], texts)

    seen, unseen = [with_answer(*x) for x in speech("calibration", 16)], speech("eval", 40)
    return Task(model, seen, "word error rate, %", rate, with_answer(*unseen[0]))


TASKS = {
    "distilgpt2": (decoder, "distilbert/distilgpt2"),
    "gpt2": (decoder, "openai-community/gpt2"),
    "smollm2": (decoder, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "wav2vec2": (recognizer, "facebook/wav2vec2-base-960h"),
    "whisper": (recognizer, "openai/whisper-tiny"),
    "dinov2": (image_encoder, "facebook/dinov2-small"),
    "minilm": (sentence_encoder, "sentence-transformers/all-MiniLM-L6-v2"),
}


def load(name: str) -> Task:
    make, repository = TASKS[name]
    return make(repository)
