"""What int8 embedding tables do to text encoders' files, accuracy and speed.

python -m bench.accuracy.embeddings
"""

import dataclasses
import functools
import tempfile
from pathlib import Path

import torch

import qfx
from bench import data
from bench.models import DISTILBERT, TOKENS, sqnr
from bench.speed.tables import cpu_name, gain
from qfx.engines.timing import interleaved

MODELS = {
    DISTILBERT: "AutoModelForSequenceClassification",
    "sentence-transformers/all-MiniLM-L6-v2": "AutoModel",
}


def measure(name: str, kind: str) -> str:
    import transformers

    model = getattr(transformers, kind).from_pretrained(name).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    options = {"padding": "max_length", "max_length": TOKENS, "truncation": True}
    calibration, held_out = (
        [
            dict(tokenizer(text, return_tensors="pt", **options))
            for text in data.sentences(x)[0][:96]
        ]
        for x in ("calibration", "eval")
    )
    preset, cells, calls = qfx.get_target("cpu"), [], {}
    expected = torch.cat([model(**batch)[0] for batch in held_out])
    for target in (dataclasses.replace(preset, embedding=None), preset):
        graph = qfx.quantize(model, calibration, target=target)
        with tempfile.TemporaryDirectory() as folder:
            qfx.save(graph, path := Path(folder, "model.qfx"))
            share = path.stat().st_size / sum(x.nbytes for x in model.parameters())
        lowered = qfx.lower(graph, strict=True)
        actual = torch.cat([lowered(**batch)[0] for batch in held_out])
        cells.append(f"{share:.3f}, {sqnr(expected, actual):.1f} dB")
        calls[target] = functools.partial(lowered, **held_out[0])
    before, after = interleaved(calls, rounds=41).values()
    return f"| {name} | {' | '.join(cells)} | {gain(after, before)} |"


@torch.no_grad()
def main() -> None:
    print(f"{cpu_name()}\n")
    print("| | float tables: file over float's, SQNR | int8 tables | speed with them, quartiles |")
    print("| --- " * 4 + "|")
    for name, kind in MODELS.items():
        print(measure(name, kind), flush=True)


if __name__ == "__main__":
    main()
