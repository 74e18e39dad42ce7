"""Tiny models of transformers. Their weights are large, so that each token depends on the past."""

import functools

import torch
import transformers as hf

import qfx

WORDS, LIMIT = 96, 48
_SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": LIMIT,
    "initializer_range": 0.3,
    "pad_token_id": 0,
}
_ENDS = {"bos_token_id": 1, "eos_token_id": 2}
_ONE = _SIZES | {"num_hidden_layers": 1}
_STACKS = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
}
_MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**_ONE, **_ENDS)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**_SIZES, num_key_value_heads=2)),
    "qwen": lambda: hf.Qwen2ForCausalLM(
        hf.Qwen2Config(
            **_ONE,
            num_key_value_heads=1,
            use_sliding_window=True,
            sliding_window=4,
            max_window_layers=0,
        )
    ),
    "bert": lambda: hf.BertForSequenceClassification(
        hf.BertConfig(**_ONE, id2label={0: "no", 1: "yes"})
    ),
    "roberta": lambda: hf.RobertaModel(hf.RobertaConfig(**_ONE | {"pad_token_id": 1})),
    "roberta decoder": lambda: hf.RobertaForCausalLM(
        hf.RobertaConfig(**_ONE | {"pad_token_id": 1}, is_decoder=True)
    ),
    "opt": lambda: hf.OPTForCausalLM(
        hf.OPTConfig(**_ONE, ffn_dim=48, word_embed_proj_dim=32, init_std=0.3)
    ),
    "mobilebert": lambda: hf.MobileBertModel(
        hf.MobileBertConfig(**_ONE, embedding_size=16, intra_bottleneck_size=16)
    ),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            vocab_size=WORDS,
            d_model=32,
            d_kv=8,
            d_ff=48,
            num_layers=1,
            num_heads=4,
            decoder_start_token_id=0,
            initializer_factor=3.0,
        )
    ),
    "whisper": lambda: hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(
            **_STACKS,
            **_ENDS,
            vocab_size=WORDS,
            d_model=32,
            num_mel_bins=8,
            max_source_positions=10,
            max_target_positions=LIMIT,
            pad_token_id=0,
            decoder_start_token_id=1,
            begin_suppress_tokens=None,
            init_std=0.3,
        )
    ),
}


@functools.cache
def model_of(name):
    torch.manual_seed(0)
    return _MODELS[name]().eval()


@functools.cache
def graph_of(name):
    return qfx.capture(model_of(name), batch_of(name))


def tokens(rows=2, length=7, padded=0):
    """The first row is padded on the left."""
    ids = torch.randint(3, WORDS, (rows, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(ids)
    ids[0, :padded] = mask[0, :padded] = 0
    return {"input_ids": ids, "attention_mask": mask}


def prompt_of(name, **sizes):
    if name == "whisper":
        return {"input_features": torch.randn(2, 8, 20, generator=torch.Generator().manual_seed(0))}
    return tokens(**sizes)


def batch_of(name):
    answer = {"decoder_input_ids": tokens(length=5)["input_ids"]}
    return prompt_of(name) | (answer if model_of(name).config.is_encoder_decoder else {})


def tokenizer():
    import tokenizers

    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(WORDS)}, unk_token="w3")
    own = tokenizers.Tokenizer(words)
    own.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=own, pad_token="w0")
