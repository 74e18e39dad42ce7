"""Any decoder of transformers with random weights, from its own default config made small."""

import contextlib
import dataclasses
import re
from typing import Any

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

WORDS, LIMIT, WINDOW = 128, 256, 8
_MOST_WEIGHTS, _MOST_LAYERS = 30_000_000, 4
_LAYERS = r"(num_(hidden_|decoder_|encoder_)?layers|n_layers?|(de|en)coder_layers|num_blocks|depth)"
_SIZES = {
    _LAYERS: 2,
    r".*vocab_size.*": WORDS,
    r"hidden_size|d_model|n_embd|emb(ed|edding)?_(dim|size)|word_embed_proj_dim|dim": 64,
    r"(attention|mamba|in|out)(put)?_(hidden|embedding)_size|lru_width|out_hidden_size": 64,
    r".*(intermediate|ffn|ffn_hidden|feed_forward)_(size|dim).*|d_inner|n_inner|dim_ff|dff": 128,
    r"(.*_)?(num_key_value|num_kv|kv_n)_heads": 2,
    r"(.*_)?(num_attention_heads|attention_heads|n_heads?|num_heads|num_(key|value)_heads)": 4,
    r"(.*_)?(head_dim|head_size|d_head|dim_head|kv_channels)": 16,
    r"qk_rope_head_dim|qk_nope_head_dim|rotary_dim": 8,
    r".*lora_rank|hidden_size_per_layer_input": 16,
    r"(.*_)?(num_(local_)?experts|n_routed_experts)|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_(top_?k|k)|top_k(_experts)?": 2,
    r"n_groups?|topk_group|mamba_n_?groups|first_k_dense_replace|num_dense_layers": 1,
    r"(ssm_)?state_size|mamba_d_state|(mamba_)?chunk_size": 16,
    r"sliding_window(_size)?|attention_(chunk|window)_size|window_size": WINDOW,
    r"max_position_embeddings|n_positions|max_seq_len|context_length|n_ctx": LIMIT,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"image_size": 32,
    r"n_shared_experts|attn_layer_offset|expert_layer_offset": 1,
    r"attn_layer_period|expert_layer_period": 2,
}
_DERIVED = ("mamba_d_head", "time_step_rank", "mamba_dt_rank")
_PATTERNS = {
    "attention_types": [[["global", "local"], 1]],
    "attn_layer_indices": [1],
    "block_types": ("recurrent", "attention"),
}
_HYBRIDS = ("linear_attention", "conv")
# Sizes that must agree with others are tried in turn, until the model runs.
_VARIANTS: tuple[dict[str, int], ...] = (
    {},
    {r"(.*_)?(num_key_value|num_kv|kv_n)_heads": 4},
    {r"mamba_n(um)?_heads|n_mamba_heads|num_heads": 8, "mamba_d_ssm": 128},
    {r"(.*_)?(num_key_value|num_kv|kv_n)_heads": 4, "head_dim": 8},
    {r"(.*_)?(head_dim|head_size|kv_channels)": -1},
    {"hybrid": 0, "mamba_n_heads": 8},
    {"hybrid": 1},
    {r"(.*_)?(head_dim|head_size|kv_channels)": -1, r".*(key_value|kv)_heads": 4},
)


def names() -> list[str]:
    return sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def decoder(name: str) -> Any:
    """It generates in PyTorch, or else this raises what the first attempt did."""
    cls = getattr(hf, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[name])
    errors = []
    for variant in _VARIANTS:
        try:
            return _running(cls, _small(cls.config_class(), _SIZES | variant))
        except Exception as error:  # Each config refuses in its own way.
            errors.append(error)
    raise errors[0]


def _running(cls: Any, config: Any) -> Any:
    with torch.device("meta"):
        if (count := sum(x.numel() for x in cls(config).parameters())) > _MOST_WEIGHTS:
            raise ValueError(f"it still has {count:,} weights")
    torch.manual_seed(0)
    model = cls(config).float().eval()
    for weight in (x for x in model.parameters() if x.ndim > 1):
        # So large that each token depends on the earlier ones, and exact in 8 bits.
        steps = torch.tensor([-1.0, -1.0, 0.0, 2.0])[torch.randint(4, weight.shape)]
        weight.data = steps / (1.5 * min(weight.shape[-1], 64)) ** 0.5
    for vector in (x for x in model.parameters() if x.ndim == 1):
        vector.data += 0.05 * torch.rand_like(vector)  # Or a router's scores would often tie.
    model.generation_config.update(eos_token_id=None, pad_token_id=0, forced_eos_token_id=None)
    ids = torch.randint(3, WORDS, (2, WINDOW + 2))
    mask = torch.ones_like(ids).triu()
    if not model(ids, attention_mask=mask).logits.isfinite().all():
        raise ValueError("its logits are not finite")
    model.generate(ids, attention_mask=mask, max_new_tokens=3, do_sample=False)
    return model


def _small(config: Any, sizes: dict[str, int]) -> Any:
    fields = (field.name for field in dataclasses.fields(config))
    stored = {name: config.attribute_map.get(name, name) for name in fields}
    given = {name: vars(config)[key] for name, key in stored.items() if key in vars(config)}
    count = next((n for name, n in given.items() if re.fullmatch(_LAYERS, name)), None)
    lists = {k: x for k, x in given.items() if isinstance(x, list | tuple) and len(x) == count}
    kept = _one_of_each_kind([x for x in lists.values() if isinstance(x[0], str)])
    changes = {name: [items[i % len(items)] for i in kept] for name, items in lists.items()}
    for name, value in given.items():
        size = next((n for key, n in reversed(sizes.items()) if re.fullmatch(key, name)), -1)
        if name in _DERIVED:
            changes[name] = type(config).__dataclass_fields__[name].default
        elif name == "layer_types" and (not value or len({*value}) == 1) and "hybrid" in sizes:
            changes[name] = [_HYBRIDS[sizes["hybrid"]], "full_attention"]
        elif name in _PATTERNS:
            changes[name] = _PATTERNS[name]
        elif isinstance(value, hf.PretrainedConfig):
            changes[name] = _small(value, sizes)
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int | list):
            changes[name] = value if isinstance(value, int) and value < 3 else 2
        elif type(value) is int and size >= 0:
            changes[name] = len(kept) if re.fullmatch(_LAYERS, name) else min(size, value)
        elif name == "is_decoder":
            changes[name] = True
        elif value is None and re.search("expert|moe_|key_value_heads|head_dim", name) and size > 0:
            changes[name] = size
    with contextlib.suppress(AttributeError):  # It works the sizes of its own layers out again.
        changes |= {"per_layer_config": None} if config.is_heterogeneous else {}
    return type(config)(**changes)


def _one_of_each_kind(lists: list[Any]) -> list[int]:
    """The first layer of each kind, and at least two."""
    first = {kind: i for i, kind in reversed(list(enumerate(zip(*lists, strict=True))))}
    return sorted(first.values())[:_MOST_LAYERS] if len(first) > 1 else [0, 1]
