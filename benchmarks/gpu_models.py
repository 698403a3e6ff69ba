"""Time decoding and prefill through `Engine` at real models' dimensions, on random weights made on the device."""

import math
import random
import tempfile
import time
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.gpu_results import BASELINE
from quantserve import Engine
from quantserve.models.run.loader import Loader
from quantserve.plan.memory import kv_bytes_per_token
from quantserve_kernels.cuda.gpu import INTERPRETED
from tests.support.checkpoints import write_sparse
from tests.support.gpu_inputs import SCHEMES, random_matrix
from tests.support.gpu_model import LLAMA_3_8B, TOY, layer_shapes, llama_config


def _with_experts(config, experts, top_k):
    names = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "norm_topk_prob": True}
    sizes = {"num_experts": experts, "num_experts_per_tok": top_k, "moe_intermediate_size": config["intermediate_size"]}
    return config | names | sizes | {"head_dim": 128}


# Llama-3-8B and Qwen3-30B-A3B.
CONFIGS = {"8B": LLAMA_3_8B, "30B-A3B": _with_experts(llama_config(48, 2048, 768, 32, 4, 151936), 128, 8)}
STREAMS, CONTEXT, STEPS, PROMPT, ROUNDS = (1, 32), 512, 100, 2048, 3
if INTERPRETED:
    CONFIGS = {"8B": TOY, "30B-A3B": _with_experts(TOY, 3, 2)}
    STREAMS, CONTEXT, STEPS, PROMPT, ROUNDS = (2,), 2, 1, 4, 1

# What the plan is told, so that it knows the weights' sizes. fp4 takes as many bits as NVFP4.
_ON_LOAD = {BASELINE: None, "int4": "int4", "nf4": "nf4", "nvfp4": "fp4", "fp8": "fp8"}


def shapes_of(config):
    hidden = config["hidden_size"]
    layer = layer_shapes(config)
    if "num_experts" in config:
        head = config["head_dim"]
        queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
        attention = {"q_proj": (queries, hidden), "k_proj": (keys, hidden), "v_proj": (keys, hidden)}
        attention |= {"o_proj": (hidden, queries), "q_norm": (head,), "k_norm": (head,)}
        layer |= {f"self_attn.{name}": shape for name, shape in attention.items()}
        expert = {name: layer.pop(f"mlp.{name}") for name in ("gate_proj", "up_proj", "down_proj")}
        for index in range(config["num_experts"]):
            layer |= {f"mlp.experts.{index}.{name}": shape for name, shape in expert.items()}
        layer["mlp.gate"] = config["num_experts"], hidden
    table = config["vocab_size"], hidden
    shapes = {"model.embed_tokens": table, "lm_head": table, "model.norm": (hidden,)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def weight_bytes(name, format):
    """Roughly."""
    bits = SCHEMES[format].bits if format in SCHEMES else 16
    return sum(map(math.prod, shapes_of(CONFIGS[name]).values())) * bits // 8


@contextmanager
def random_engine(device, config, format):
    """The checkpoint is all holes, and the loader is handed random matrices in their place."""

    def read(_, matrix):
        shape = len(matrix.rows), len(matrix.columns)
        is_quantized = matrix.stored.resident_bits < 16
        make = for_experts if ".experts." in matrix.stored.module else random_matrix
        yield make(SCHEMES[format] if is_quantized else None, *shape, device)

    # Each expert is packed into memory of its own, so they may as well be equal. There are 18,432 matrices.
    for_experts = cache(random_matrix)
    norm_weight = Loader.norm_weight
    options = {"max_num_seqs": max(STREAMS), "max_model_len": PROMPT + 16, "verify": False}
    if INTERPRETED:
        options["kv_cache_memory_bytes"] = 2**20
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(Loader, "_read", read),
        patch.object(Loader, "norm_weight", lambda *given: torch.ones_like(norm_weight(*given))),
    ):
        write_sparse(folder, config, shapes_of(config))
        with Engine(folder, device=device.type, kernels="triton", quantization=_ON_LOAD[format], **options) as engine:
            yield engine


def compile_kernels(device, name, format):
    """One layer has them all. A start stops trying kernels after a while, and the next goes on from there."""
    for _ in range(2):
        with random_engine(device, CONFIGS[name] | {"num_hidden_layers": 1}, format) as engine:
            _seconds(engine, _prompts(engine, 1, PROMPT), 2)


def time_model(device, name, format):
    """Yields a column's title, its seconds, and for decoding the bytes that a step has to read."""
    with random_engine(device, CONFIGS[name], format) as engine:
        if fallbacks := engine._replica.engine.stats.kernel_fallbacks:
            raise RuntimeError(f"{fallbacks} weights run on the reference")
        for streams in STREAMS:
            prompts = _prompts(engine, streams, CONTEXT)
            _seconds(engine, prompts, 2)  # from now on the prefix cache has them
            first = min(_seconds(engine, prompts, 1) for _ in range(ROUNDS))
            whole = min(_seconds(engine, prompts, 1 + STEPS) for _ in range(ROUNDS))
            step = whole if INTERPRETED else (whole - first) / STEPS
            yield f"a step of {streams} streams", step, _step_bytes(engine, CONFIGS[name], streams)
        prefill = min(_seconds(engine, _prompts(engine, 1, PROMPT), 1) for _ in range(ROUNDS))
        yield f"a prompt of {PROMPT}", prefill, None


def _prompts(engine, count, length):
    return [random.choices(range(engine._replica.plan.vocab_size), k=length) for _ in range(count)]


def _seconds(engine, prompts, tokens):
    """Sampled, since greedy streams of a random model fall into step, and then choose the same experts."""
    began = time.perf_counter()
    answers = engine.generate(prompts, max_tokens=tokens, temperature=1, ignore_eos=True)
    seconds = time.perf_counter() - began
    assert all(len(answer.token_ids) == tokens for answer in answers)
    return seconds


def _step_bytes(engine, config, streams):
    """The cache and the weights as a checkpoint stores them, less the embedding and the experts that none chooses."""
    plan = engine._replica.plan
    chosen_share = 1
    if counts := list(engine._replica.expert_counts().values()):
        chances = np.stack([config["num_experts_per_tok"] * layer / layer.sum() for layer in counts])
        chosen_share = float((1 - (1 - chances) ** streams).mean())
    total = streams * (CONTEXT + STEPS / 2) * kv_bytes_per_token(plan, plan.model)
    for module, weight in plan.weights.items():
        if "embed_tokens" not in module:
            share = chosen_share if ".experts." in module else 1
            total += share * math.prod(weight.shape) * weight.bits_per_weight / 8
    return total
