#!/usr/bin/env python3
"""Each format's speed against W4A16, at SmolLM2-1.7B's shapes. Run it with the repository on PYTHONPATH.

    formats.py FOLDER

FOLDER keeps the checkpoints (11 GB). Speed does not depend on values, so they repeat one layer of random weights.
"""

import json
import statistics
import sys
from pathlib import Path

from timing import Stream, random_prompt, start

from tests.support import encoders
from tests.support.checkpoints import encode, random_llama, save

LAYERS = 24
TURNS = 16
SHAPES = {"vocab_size": 49152, "hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": True}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 32}
BASELINE = "w4a16"
FORMATS = {
    BASELINE: encoders.ct_packed(group=32),
    "gptq-act-order": encoders.gptq(symmetric=False, act_order=True),
    "awq": encoders.awq(),
    "nf4": encoders.bnb_nf4(),
    "nvfp4": encoders.nvfp4(),
    "w8a8": encoders.ct_w8a8(),
    "fp8": encoders.fp8(),
    "bf16": None,
}


def write_checkpoints(root: Path) -> None:
    missing = [name for name in FORMATS if not (root / name).exists()]
    if not missing:
        return
    model = random_llama(num_hidden_layers=1, **SHAPES, **HEADS)
    tensors = {name: tensor for name, tensor in model.state_dict().items() if name != "lm_head.weight"}
    config = model.config.to_diff_dict() | {"architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
    for name in missing:
        stored, _, settings = encode(tensors, FORMATS[name])
        repeated = {key.replace("layers.0.", f"layers.{n}."): t for n in range(LAYERS) for key, t in stored.items()}
        extra = {"num_hidden_layers": LAYERS} | ({"quantization_config": settings} if settings else {})
        save(root / name, config | extra, repeated)


def compare(root: Path) -> None:
    """A format takes turns with the baseline, so that the machine's drift cancels in their ratio."""
    prompt = random_prompt(128)
    with start(str(root / BASELINE), kv_cache_memory_bytes="128Mi") as baseline:
        for name in FORMATS:
            with start(str(root / name), kv_cache_memory_bytes="128Mi") as replica:
                turns = [[Stream(each.engine, prompt, 8).wait() for each in (replica, baseline)] for _ in range(TURNS)]
            figures = {
                "weight_mb": round(replica.plan.ranks[0].weight_bytes / 1e6),
                "prefill": round(len(prompt) / turns[0][0].first_token_seconds, 1),
                "decode": round(statistics.median(1 / ours.step_seconds for ours, _ in turns), 1),
                "ratio": round(statistics.median(base.step_seconds / ours.step_seconds for ours, base in turns), 2),
            }
            print(name, json.dumps(figures), flush=True)


if __name__ == "__main__":
    write_checkpoints(Path(sys.argv[1]))
    compare(Path(sys.argv[1]))
