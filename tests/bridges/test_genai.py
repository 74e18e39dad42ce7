"""Folders for the two GenAI libraries, which run them in processes that have no qfx."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers as hf

import qfx
from bench.coverage import tiny
from tests.bridges.language_models import tokens

PROMPT, COUNT = [5, 9, 7, 30, 11], 12
GENERATE = {
    "openvino-genai": """
import numpy, openvino, openvino_genai
pipeline = openvino_genai.LLMPipeline(folder, "CPU", INFERENCE_PRECISION_HINT="f32")
options = {"max_new_tokens": count, "ignore_eos": True, "apply_chat_template": False}
[ids] = pipeline.generate(openvino.Tensor(numpy.array([prompt])), **options).tokens
text = len(sys.argv) > 4 and pipeline.generate(sys.argv[4], **options)
""",
    "onnxruntime-genai": """
import onnxruntime_genai as genai
model = genai.Model(folder)
options = genai.GeneratorParams(model)
options.set_search_options(max_length=len(prompt) + count)
generator = genai.Generator(model, options)
generator.append_tokens(prompt)
while not generator.is_done():
    generator.generate_next_token()
ids = generator.get_sequence(0).tolist()[len(prompt):]
text = len(sys.argv) > 4 and genai.Tokenizer(model).encode(sys.argv[4]).tolist()
""",
}


@pytest.fixture(scope="module")
def environment(pytestconfig):
    """OpenVINO GenAI pins its own OpenVINO, so it is installed apart, once."""
    folder = pytestconfig.cache.mkdir(f"openvino-genai-{sys.implementation.cache_tag}")
    if not (folder / "openvino_genai").exists():
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder]
        subprocess.run([*command, "openvino-genai"], check=True)
    paths = os.pathsep.join(map(str, (folder, Path(qfx.__file__).parents[1])))
    return os.environ | {"PYTHONPATH": paths}


def generated(format, folder, environment, *text):
    code = "import json, sys\nsys.modules['qfx'] = None\n"
    code += "folder, prompt, count = sys.argv[1], *map(json.loads, sys.argv[2:4])"
    code += GENERATE[format] + "print(json.dumps([ids, text]))"
    command = [sys.executable, "-c", code, folder, str(PROMPT), str(COUNT), *text]
    return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])


@functools.cache
def graph_of(name, target):
    model = tiny.decoder(name)
    model.generation_config.eos_token_id = 2
    return qfx.quantize(model, [tokens(4, 12)], target=target, effort=0)


def expected(graph):
    ids = graph.generate(torch.tensor([PROMPT]), max_new_tokens=COUNT)[0, len(PROMPT) :].tolist()
    assert len(ids) == COUNT
    return ids


@pytest.mark.parametrize("format", GENERATE)
@pytest.mark.parametrize(("name", "target"), [("gpt2", "cpu-w8"), ("gemma3_text", "cpu-w4")])
def test_the_library_generates_the_graphs_tokens(name, target, format, tmp_path, environment):
    qfx.export(graph := graph_of(name, target), tmp_path / "new", format=format)
    assert generated(format, tmp_path / "new", environment)[0] == expected(graph)


def tokenizer():
    words = ["<unk>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {word: i for i, word in enumerate(words[: tiny.WORDS])}
    return hf.GPT2Tokenizer(vocabulary, [], unk_token="<unk>", bos_token="<s>", eos_token="</s>")


def test_the_folders_have_the_tokenizer(tmp_path, environment):
    graph, own = graph_of("llama", "cpu-w4"), tokenizer()
    text = own.decode(PROMPT)
    qfx.export(graph, tmp_path / "ort", format="onnxruntime-genai", tokenizer=own)
    assert generated("onnxruntime-genai", tmp_path / "ort", environment, text) == [
        expected(graph),
        PROMPT,
    ]
    qfx.save(graph, tmp_path / "a.qfx")
    code = (
        "import qfx, transformers as hf; tokenizer = hf.AutoTokenizer.from_pretrained('ort')\n"
        "qfx.export(qfx.load('a.qfx'), 'ov', format='openvino-genai', tokenizer=tokenizer)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)
    answer = own.decode(expected(graph), skip_special_tokens=True)
    assert generated("openvino-genai", tmp_path / "ov", environment, text)[1] == answer


def test_what_no_pipeline_takes_is_refused_and_nothing_appears(tmp_path):
    plain = qfx.quantize(torch.nn.Linear(4, 4), torch.ones(2, 4), target="cpu-w8")
    for graph, format, cause in (
        (plain, "openvino-genai", "for models of transformers"),
        (plain, "gguf", "There is no format 'gguf'"),
        (graph_of("mamba", "cpu-w8"), "onnxruntime-genai", "has other state"),
    ):
        with pytest.raises(qfx.Error, match=cause):
            qfx.export(graph, tmp_path / "new", format=format)
    assert list(tmp_path.iterdir()) == []
