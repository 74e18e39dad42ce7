"""A model that sees encodes each picture once, and its decoder keeps a cache."""

import collections

import pytest
import torch
import transformers as hf

import qfx
from bench.coverage.census import error, logits_along
from tests.bridges.language_models import tokens

PICTURE = 127
TEXT = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}


def llava():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    vision = hf.CLIPVisionConfig(**sizes, num_attention_heads=2, image_size=8, patch_size=4)
    config = hf.LlavaConfig(
        vision_config=vision, text_config=hf.LlamaConfig(**TEXT), image_token_index=PICTURE
    )
    return hf.LlavaForConditionalGeneration(config)


def qwen():
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
    text = TEXT | {"rope_parameters": rope, "bos_token_id": 1, "eos_token_id": 2}
    config = hf.Qwen2VLConfig(vision_config=vision, text_config=text, image_token_id=PICTURE)
    return hf.Qwen2VLForConditionalGeneration(config)


def with_pictures(make, rows, length, padded=0):
    batch = tokens(rows, length, padded)
    batch["input_ids"][:, 3:7] = PICTURE
    if make is llava:
        return batch | {"pixel_values": torch.randn(rows, 3, 8, 8)}
    return batch | {
        "pixel_values": torch.randn(rows * 16, 24),
        "image_grid_thw": torch.tensor([[1, 4, 4]] * rows),
        "mm_token_type_ids": (batch["input_ids"] == PICTURE).int(),
    }


@pytest.mark.parametrize("make", [llava, qwen])
@torch.no_grad()
def test_it_takes_any_batch_and_text_alone_from_a_file_that_needs_no_model(make, tmp_path):
    model = make().eval()
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    data = [with_pictures(make, 2, 10), with_pictures(make, 1, 12)]
    options = {"target": "cpu-w8", "effort": 0, "exclude": [torch.nn.modules.conv._ConvNd]}
    qfx.save(qfx.quantize(model, data, **options), tmp_path / "a.qfx")
    fast, calls = qfx.lower(qfx.load(tmp_path / "a.qfx")), collections.defaultdict(list)
    for path, part in fast.parts.items():
        part.register_forward_hook(lambda _, x, y, path=path: calls[path].append(y))
    for prompt in (tokens(2, 5, 1), with_pictures(make, 1, 9), with_pictures(make, 3, 14, 2)):
        calls.clear()
        assert error(logits_along(model, prompt), logits_along(fast, prompt)) < 0.1
    assert [y[0].shape[1] for y in calls["model.language_model"]] == [14] + [1] * 11
    assert {len(found) for path, found in calls.items() if "vis" in path} == {1}
    assert fast.parts["model.language_model"].plan.stateful
    assert qfx.inspect(fast).size < sum(x.nbytes for x in model.parameters()) / 2
