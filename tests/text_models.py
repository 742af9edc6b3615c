"""Tiny text models with random weights, and texts in each form that a tokenizer gives."""

import numpy as np
import pytest
import torch

transformers = pytest.importorskip("transformers")

WORDS, PAD = 50, 0
_SMALL = {"vocab_size": WORDS, "pad_token_id": PAD, "bos_token_id": None, "eos_token_id": None}
# One noiseless step by every user on all its rows, with no clipping.
PLAIN = {
    "rounds": 1,
    "local_steps": 1,
    "local_lr": 0.5,
    "server_lr": 1.0,
    "clip_norm": 1e6,
    "noise_multiplier": 0,
    "seed": 0,
}
PRIVATE = {"rounds": 2, "cohort_size": 4, "local_lr": 0.5, "clip_norm": 0.1, "noise_multiplier": 1}


def gpt2(head="LMHeadModel", dropout=0.0, **more):
    drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 40}
    torch.manual_seed(0)
    config = transformers.GPT2Config(**_SMALL | sizes | drops | more)
    return getattr(transformers, f"GPT2{head}")(config)


def bert(head="ForSequenceClassification", **more):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 16, "max_position_embeddings": 40, "initializer_range": 0.3}
    drops = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    torch.manual_seed(0)
    config = transformers.BertConfig(**_SMALL | sizes | drops | more)
    return getattr(transformers, f"Bert{head}")(config)


def texts(count, shortest=2, longest=9, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(1, WORDS, n).tolist() for n in rng.integers(shortest, longest + 1, count)]


def padded(rows, filler=PAD, left=False, width=None):
    width = width or max(map(len, rows))
    fills = [[filler] * (width - len(row)) for row in rows]
    return torch.tensor([f + row if left else row + f for f, row in zip(fills, rows, strict=True)])


def encoded(rows, **how):
    """Return what a tokenizer gives for these texts, with padding."""
    mask = padded([[1] * len(row) for row in rows], 0, **how)
    return {"input_ids": padded(rows, **how), "attention_mask": mask}


def weights(module):
    return torch.cat([p.detach().flatten() for p in module.parameters() if p.requires_grad])
