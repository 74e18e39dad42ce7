"""Writes a mixture of experts with random weights, for `bench.generate --model`."""

import sys

import torch
import transformers

from bench.generate.__main__ import DECODER

if __name__ == "__main__":
    tokenizer = transformers.AutoTokenizer.from_pretrained(DECODER)
    config = transformers.Qwen3MoeConfig(
        vocab_size=len(tokenizer),
        hidden_size=512,
        num_hidden_layers=8,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=64,
        num_experts=32,
        num_experts_per_tok=4,
        moe_intermediate_size=512,
        norm_topk_prob=True,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    for part in (transformers.Qwen3MoeForCausalLM(config), tokenizer):
        part.save_pretrained(sys.argv[1])
