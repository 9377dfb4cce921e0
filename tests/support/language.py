"""Miniature language models, and what the tests of their generation share."""

import copy

import torch
import transformers

import torch_webgpu_ops as wg

SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def miniature(kind, dtype=torch.float32, **sizes):
    config = transformers.AutoConfig.for_model(kind, **SIZES | sizes)
    maker = (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )
    return (transformers.AutoModel if kind == "bert" else maker).from_config(config).to(dtype).eval()


def stock_and_optimized(kind="llama", **sizes):
    model = miniature(kind, **sizes)
    return model, wg.optimize(copy.deepcopy(model))


def prompt(length=5):
    ids = torch.randint(3, 96, (1, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def padded_batch(length=7):
    ids = torch.randint(3, 96, (2, length))
    ids[0, :2] = 0
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}
