import json
import math

import pytest
import torch

import qfx
from qfx.cli import main, progress
from tests.bridges.language_models import model_of, tokenizer

LINES = ["w5 w6 w7 w8 w9 w10", "w40 w3", "w11 w12 w13 w14"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in (model_of("gpt2"), tokenizer()):
        part.save_pretrained("tiny")
    (tmp_path / "a.txt").write_text("\n\n".join(LINES))


@torch.no_grad()
def test_a_folder_is_quantized_on_text_and_judged_by_its_next_tokens(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_DELAY", 0)
    assert main(["quantize", "tiny", "a.txt", "-o", "q.qfx", "--target", "cpu-w4"]) == 0
    shown = capsys.readouterr().err
    assert "qfx: Layer 1 of" in shown and not {"\r", "\x1b"} & set(shown)
    assert main(["evaluate", "q.qfx", "a.txt", "--reference=tiny", "--batch-size=2", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    model, q, loss, divergence = model_of("gpt2"), qfx.load("q.qfx"), 0, 0
    for ids in (tokenizer()(line, return_tensors="pt").input_ids for line in LINES):
        loss += model(ids, labels=ids).loss * (ids.shape[1] - 1)
        pair = (torch.distributions.Categorical(logits=x(ids).logits[0, :-1]) for x in (model, q))
        divergence += torch.distributions.kl_divergence(*pair).sum()
    assert facts["tokens"] == 9
    assert facts["reference_perplexity"] == pytest.approx(math.exp(loss / 9), rel=1e-4)
    assert facts["kl_divergence"] == pytest.approx(float(divergence / 9), rel=1e-2)
    assert main(["evaluate", "q.qfx", "a.txt"]) == 1
    assert "Pass --tokenizer tiny" in capsys.readouterr().err


@pytest.mark.filterwarnings("always:The checkpoint has scales")
def test_folders_for_servers_are_written_with_the_tokenizer_and_a_checkpoint_is_read(
    tmp_path, capsys
):
    model_of("llama").save_pretrained("tiny")
    command = ["quantize", "tiny", "a.txt", "--target=cpu-w8", "--effort=0"]
    assert main([*command, "-o", "ort", "--format=onnxruntime-genai"]) == 0
    assert {"genai_config.json", "tokenizer.json"} < {x.name for x in (tmp_path / "ort").iterdir()}
    assert main([*command, "-o", "small", "--format=compressed-tensors", "--kv-cache"]) == 0
    config = json.loads((tmp_path / "small" / "config.json").read_text())
    assert config["quantization_config"]["kv_cache_scheme"]["type"] == "float"
    capsys.readouterr()
    assert main(["evaluate", "small", "a.txt", "--reference=tiny", "--json"]) == 0
    facts, said = capsys.readouterr()
    assert 0 < json.loads(facts)["kl_divergence"] < 0.01 and "keeps its own in float" in said
    assert main([*command, "-o", "q.qfx", "--kv-cache"]) == 1
    assert "needs --format compressed-tensors" in capsys.readouterr().err


@pytest.mark.parametrize("contents, phrase", [(b"\n \n", "no text"), (b"\xff\xfe", "not UTF-8")])
def test_a_bad_text_file_is_named(contents, phrase, tmp_path, capsys):
    (tmp_path / "b.txt").write_bytes(contents)
    assert main(["quantize", "tiny", "b.txt", "-o", "q.qfx"]) == 1
    assert phrase in capsys.readouterr().err


def test_batches_of_text_need_no_padding_token(capsys):
    words = tokenizer()
    words.pad_token = None
    words.save_pretrained("tiny")
    assert main(["quantize", "tiny", "a.txt", "-o", "q.qfx", "--batch-size=2", "--effort=0"]) == 0
    scores = []
    for size in (1, 3):
        capsys.readouterr()
        assert (
            main(
                ["evaluate", "q.qfx", "a.txt", "--reference=tiny", f"--batch-size={size}", "--json"]
            )
            == 0
        )
        scores.append(json.loads(capsys.readouterr().out)["reference_perplexity"])
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)
