"""What a replica can be told. `Engine`'s keywords and the commands' flags both come from here."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


def option(default: Any, help: str, *, choices: tuple[str, ...] = (), minimum: float | None = None) -> Any:
    return field(default=default, metadata={"help": help, "choices": choices, "minimum": minimum})


@dataclass(frozen=True)
class EngineOptions:
    model: str
    revision: str | None = option(None, "The hub's branch, tag or commit.")
    tokenizer: str | None = option(None, "A folder or hub id to take the tokenizer from.")
    tokenizer_revision: str | None = option(None, "The tokenizer's branch, tag or commit.")
    quantization: str | None = option(
        None, "Quantize an unquantized checkpoint while loading: int4, int8, nf4, fp4 or fp8."
    )
    dtype: str = option("auto", "The type of activations.", choices=("auto", "float32", "bfloat16", "float16"))
    kv_cache_dtype: str = option("auto", "The type of the KV cache.", choices=("auto", "fp8"))
    device: str = option("auto", "Where to compute.", choices=("auto", "cpu", "cuda"))
    kernels: str = option("auto", "Which kernels to use.", choices=("auto", "reference", "triton"))
    tensor_parallel_size: int = option(1, "Ranks that share each layer.", minimum=1)
    pipeline_parallel_size: int = option(1, "Stages that the layers are cut into.", minimum=1)
    distributed_executor_backend: str = option(
        "auto", "What starts several ranks: Ray, or plain processes (mp).", choices=("auto", "ray", "mp")
    )
    ray_address: str | None = option(None, "A running Ray cluster to place the ranks on.")
    max_model_len: int | None = option(None, "The most tokens in a prompt and its answer together.", minimum=2)
    max_num_seqs: int = option(256, "The most requests in one step.", minimum=1)
    max_num_batched_tokens: int | None = option(None, "The most tokens in one step.", minimum=1)
    gpu_memory_utilization: float = option(0.9, "The share of each GPU's memory to use.")
    kv_cache_memory_bytes: int | None = option(None, "The KV cache of each rank, such as 4Gi.", minimum=1)
    enable_prefix_caching: bool = option(True, "Reuse the cache of prompts that begin alike.")
    enforce_eager: bool = option(False, "Do not capture decode steps as graphs.")
    language_model_only: bool = option(False, "Neither build nor read a vision tower.")
    speculative_config: Any = option(None, 'JSON, such as {"method": "ngram", "num_speculative_tokens": 4}.')
    verify: bool = option(True, "Prove the model's output before serving it.")
    max_kl: float = option(0.1, "Verification: the most that the fast path may differ from the reference.", minimum=0)
    max_bits_per_byte: float = option(2.0, "Verification: the most that plain English may cost.", minimum=0)


@dataclass(frozen=True)
class Speculation:
    """`speculative_config`, parsed. `EngineOptions.speculative_config` holds one of these or None."""

    method: str  # draft_model, mtp or ngram
    num_speculative_tokens: int = 4
    model: str | None = None
    revision: str | None = None
    quantization: str | None = None
    prompt_lookup_min: int = 2
    prompt_lookup_max: int = 4
