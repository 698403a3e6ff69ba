#!/usr/bin/env python3
"""Compare the native kernels with a float32 pass over the same weights, on two texts of 4,096 tokens.

One is Python's manual. The other is the Apache licence and `heapq.py`, which models know by heart, and which is far
more sensitive to rounding.

accuracy.py MODEL[:QUANTIZATION] ...
"""

import heapq
import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from timing import start

from quantserve import Engine

PASSAGES, LENGTH = 8, 512


def passages_by_text(model: str) -> dict[str, list[list[int]]]:
    with start(model, kv_cache_memory_bytes="256Mi") as replica:
        tokenizer = replica.tokenizer
    manual = (tokenizer.encode(" ".join(text.split())) for text in topics.values())
    files = (Path(__file__).parents[1] / "LICENSE", Path(heapq.__file__))
    memorized = tokenizer.encode("".join(file.read_text() for file in files))
    return {
        "manual": [tokens[:LENGTH] for tokens in manual if len(tokens) >= LENGTH][:PASSAGES],
        "memorized": [memorized[first : first + LENGTH] for first in range(0, PASSAGES * LENGTH, LENGTH)],
    }


def compare(fast: Engine, exact: Engine, passages: list[list[int]]) -> dict[str, float]:
    divergence = extra_loss = 0.0
    for tokens in passages:
        found, truth = fast.score(tokens), exact.score(tokens)
        divergence += float((truth.exp() * (truth - found)).sum(1).mean())
        extra_loss += float((truth - found)[torch.arange(LENGTH - 1), tokens[1:]].mean())
    perplexity_ratio = float(torch.tensor(extra_loss / len(passages)).exp())
    return {"mean_kl": round(divergence / len(passages), 4), "perplexity_ratio": round(perplexity_ratio, 4)}


def measure(model: str, quantization: str | None) -> dict[str, dict[str, float]]:
    options = {"quantization": quantization, "device": "cpu", "verify": False, "kv_cache_memory_bytes": "256Mi"}
    with Engine(model, **options) as fast, Engine(model, kernels="reference", dtype="float32", **options) as exact:
        return {text: compare(fast, exact, passages) for text, passages in passages_by_text(model).items()}


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        name, _, scheme = argument.partition(":")
        print(argument, json.dumps(measure(name, scheme or None)), flush=True)
