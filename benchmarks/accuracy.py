#!/usr/bin/env python3
"""Compare the native kernels with a float32 pass over the same weights, on 4,096 tokens of Python's manual.

accuracy.py MODEL[:QUANTIZATION] ...
"""

import json
import sys
from pydoc_data.topics import topics

import torch

from quantserve import Engine
from quantserve.checkpoint import side_files
from quantserve.text.tokenizer import load_tokenizer

PASSAGES, LENGTH = 8, 512


def compare(model: str, quantization: str | None) -> dict[str, float]:
    tokenizer = load_tokenizer(side_files(model, None))
    texts = (tokenizer.encode(" ".join(text.split())) for text in topics.values())
    passages = [tokens[:LENGTH] for tokens in texts if len(tokens) >= LENGTH][:PASSAGES]
    options = {"quantization": quantization, "device": "cpu", "verify": False, "kv_cache_memory_bytes": "256Mi"}
    divergence = extra_loss = 0.0
    with Engine(model, **options) as fast, Engine(model, kernels="reference", dtype="float32", **options) as exact:
        for tokens in passages:
            found, truth = fast.score(tokens), exact.score(tokens)
            divergence += float((truth.exp() * (truth - found)).sum(1).mean())
            extra_loss += float((truth - found)[torch.arange(LENGTH - 1), tokens[1:]].mean())
    perplexity_ratio = float(torch.tensor(extra_loss / len(passages)).exp())
    return {"mean_kl": round(divergence / len(passages), 4), "perplexity_ratio": round(perplexity_ratio, 4)}


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        name, _, scheme = argument.partition(":")
        print(argument, json.dumps(compare(name, scheme or None)), flush=True)
