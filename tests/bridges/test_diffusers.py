"""A denoiser's graph stands in its pipeline, which also calibrates it."""

import contextlib

import diffusers
import pytest
import torch

import qfx
from tests.models import sqnr

BLOCKS = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 8}


def text_to_image():
    unet = diffusers.UNet2DConditionModel(
        **BLOCKS,
        sample_size=8,
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        cross_attention_dim=16,
    )
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    absent = dict.fromkeys(("text_encoder", "tokenizer", "safety_checker", "feature_extractor"))
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    pipeline = diffusers.StableDiffusionPipeline(
        vae=vae, unet=unet.eval(), scheduler=scheduler, requires_safety_checker=False, **absent
    )
    text = torch.randn(2, 2, 5, 16)
    return (
        pipeline,
        "unet",
        lambda rows: {
            "prompt_embeds": text[0, :rows],
            "negative_prompt_embeds": text[1, :rows],
            "output_type": "latent",
            "guidance_scale": 1.5,
        },
    )


def by_class():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1, "sample_size": 8}
    transformer = diffusers.DiTTransformer2DModel(**sizes, out_channels=4).eval()
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4).eval()
    pipeline = diffusers.DiTPipeline(transformer, vae, diffusers.DDIMScheduler())
    return (
        pipeline,
        "transformer",
        lambda rows: {"class_labels": [7, 9][:rows], "output_type": "np"},
    )


@pytest.mark.parametrize("make", [text_to_image, by_class])
def test_a_denoiser_is_calibrated_by_its_pipeline_and_takes_any_scheduler(make, tmp_path):
    pipeline, name, arguments = make()
    pipeline.set_progress_bar_config(disable=True)
    model = getattr(pipeline, name)

    def pictures(rows=1):
        made = pipeline(**arguments(rows), num_inference_steps=4, generator=torch.manual_seed(0))
        return torch.as_tensor(made.images)

    with pytest.warns(qfx.Warning, match="< 64") if name == "unet" else contextlib.nullcontext():
        qfx.save(qfx.quantize(model, pictures, effort=0), tmp_path / "a.qfx")
    fast = qfx.lower(qfx.load(tmp_path / "a.qfx"))
    for scheduler in (diffusers.DDIMScheduler, diffusers.EulerDiscreteScheduler):
        pipeline.scheduler = scheduler.from_config(pipeline.scheduler.config)
        setattr(pipeline, name, model)
        expected = pictures(2)
        setattr(pipeline, name, fast)
        assert 15 < sqnr(expected, pictures(2)) < 80


def test_a_function_that_never_calls_the_model_is_an_error():
    with pytest.raises(qfx.Error, match="never called the model"):
        qfx.quantize(torch.nn.Linear(2, 2), lambda: None)
