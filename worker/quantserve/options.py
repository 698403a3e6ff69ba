"""What a replica can be told. `Engine`'s keywords and the commands' flags both come from here."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from quantserve.errors import OptionError
from quantserve.settings import build, option, parse_count, parse_object, parse_size


@dataclass(frozen=True)
class Speculation:
    method: str = option(
        "draft_model",
        "Where drafts come from.",
        choices=("draft_model", "mtp", "ngram"),
        synonyms={"draft": "draft_model"},
    )
    num_speculative_tokens: int = option(4, "The most drafts a step.", minimum=1, maximum=32)
    model: str | None = option(None, "The draft model.", parse=os.fspath)
    revision: str | None = option(None, "Its branch, tag or commit.")
    quantization: str | None = option(None, "How to quantize it while loading. Default: as --quantization says.")
    draft_tensor_parallel_size: int = option(1, "A draft runs whole on one rank.", minimum=1, maximum=1)
    prompt_lookup_min: int = option(2, "The shortest n-gram to look up.", minimum=1)
    prompt_lookup_max: int = option(4, "The longest.", minimum=1)


@dataclass(frozen=True)
class Check:
    """A user's own verification check, spelt as in a QuantModel."""

    contains: str = option("", "What the greedy answer must contain.")
    prompt: str | None = option(None, "Text to continue.")
    messages: Any = option(None, "A chat to answer.")
    maxTokens: int = option(64, "The longest answer.", minimum=1)


def _from_json(value: Any, kind: type, example: str) -> Any:
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        parsed = None
    if not isinstance(parsed, kind):
        raise ValueError(f"must be JSON such as '{example}'")
    return parsed


def _parse_speculation(value: Any) -> Speculation:
    given = _from_json(value, Mapping, '{"method": "ngram", "num_speculative_tokens": 4}')
    speculation = build(Speculation, given, lambda name: f'"{name}" in --speculative-config')
    if (speculation.method == "draft_model") != (speculation.model is not None):
        raise ValueError('must have either a draft "model", or a "method" of mtp or ngram')
    if "prompt_lookup_min" not in given:
        speculation = replace(speculation, prompt_lookup_min=min(2, speculation.prompt_lookup_max))
    if speculation.prompt_lookup_min > speculation.prompt_lookup_max:
        raise ValueError('must have a "prompt_lookup_min" of at most "prompt_lookup_max"')
    return speculation


def _parse_checks(value: Any) -> tuple[Check, ...]:
    example = '[{"prompt": "The capital of France is", "contains": "Paris"}]'
    checks = tuple(
        build(Check, _from_json(each, Mapping, example), lambda name: f'"{name}" in --verify-checks')
        for each in _from_json(value, list, example)
    )
    for check in checks:
        is_chat = isinstance(check.messages, list) and all(map(_is_message, check.messages))
        if not check.contains or not (check.messages is None if check.prompt else is_chat):
            raise ValueError('must give each check "contains", and either "prompt" or "messages" of role and content')
    return checks


def _is_message(value: Any) -> bool:
    has_fields = isinstance(value, dict) and value.keys() == {"role", "content"}
    return has_fields and all(isinstance(text, str) for text in value.values())


def _parse_adapters(value: Any) -> tuple[str, ...]:
    """Each as NAME=SOURCE. Python may give a mapping, and vLLM's command lines JSON with a name and a path."""
    if isinstance(value, Mapping):
        pairs = [(name, os.fspath(source)) for name, source in value.items()]
    else:
        pairs = list(map(_name_and_source, [value] if isinstance(value, str) else value))
    for name, source in pairs:
        if not (isinstance(name, str) and name and source and name.isprintable() and "=" not in name):
            raise ValueError("must give each adapter as NAME=SOURCE")
    if len(dict(pairs)) < len(pairs):
        raise ValueError("must give each adapter a name of its own")
    return tuple(f"{name}={source}" for name, source in pairs)


def _name_and_source(entry: Any) -> tuple[str, str]:
    if isinstance(entry, str) and not entry.lstrip().startswith("{"):
        name, _, source = entry.partition("=")
        return name, source
    given = _from_json(entry, Mapping, '{"name": NAME, "path": SOURCE}')
    return given.get("name", ""), os.fspath(given.get("path", ""))


def _parse_length(value: int | str) -> int | None:
    return None if str(value).lower() in ("auto", "-1") else parse_count(value)


@dataclass(frozen=True)
class EngineOptions:
    model: str
    revision: str | None = option(None, "The hub's branch, tag or commit.")
    tokenizer: str | None = option(None, "A folder or hub id to take the tokenizer from.", parse=os.fspath)
    tokenizer_revision: str | None = option(None, "The tokenizer's branch, tag or commit.")
    hf_overrides: dict[str, Any] | None = option(None, "JSON: changes to config.json.", parse=parse_object)
    runner: str = option(
        "auto",
        "Whether the model generates, or pools to embed or rerank. Default: as its files say.",
        choices=("auto", "generate", "pooling"),
    )
    convert: str = option(
        "auto",
        "Make a model embed, or rerank (classify), whatever its files say.",
        choices=("auto", "embed", "classify"),
        synonyms={"none": "auto"},
    )
    input_tokenizer: str | None = option(
        None, "Whose token ids an embedder is sent, if not its own: a folder, hub id or tiktoken file.", parse=os.fspath
    )
    quantization: str | None = option(
        None, "Quantize an unquantized checkpoint while loading: int4, int8, nf4, fp4 or fp8.", short="-q"
    )
    dtype: str = option(
        "auto",
        "The type of activations; on a CPU, of the KV cache.",
        choices=("auto", "float32", "bfloat16", "float16"),
        synonyms={"half": "float16", "float": "float32"},
        parse=lambda value: str(value).removeprefix("torch."),
    )
    kv_cache_dtype: str = option(
        "auto", "The KV cache's type.", choices=("auto", "fp8"), synonyms={"fp8_e4m3": "fp8", "bfloat16": "auto"}
    )
    device: str = option("auto", "Where to compute.", choices=("auto", "cpu", "cuda"), parse=str)
    kernels: str = option("auto", "Which kernels to use.", choices=("auto", "reference", "triton"))
    tensor_parallel_size: int = option(1, "Ranks that share each layer.", minimum=1, short="-tp")
    pipeline_parallel_size: int = option(1, "Stages that the layers are cut into.", minimum=1, short="-pp")
    enable_expert_parallel: bool | None = option(
        None, "Give each tensor rank whole experts, not a slice of each. Default: whichever is more even.", short="-ep"
    )
    distributed_executor_backend: str = option(
        "auto",
        "What starts several ranks: Ray, or plain processes (mp).",
        choices=("auto", "ray", "mp"),
        synonyms={"uni": "auto"},
    )
    ray_address: str | None = option(None, "HOST:PORT of a running Ray cluster to place the ranks on.")
    max_model_len: int | None = option(
        None, "The most tokens in a prompt and its answer together, or auto.", minimum=2, parse=_parse_length
    )
    max_num_seqs: int = option(256, "The most requests in one step.", minimum=1)
    max_num_batched_tokens: int | None = option(
        None,
        "The most tokens in one step. Default: 2048 on a GPU; on a CPU 256, or 1024 to embed or rerank.",
        minimum=1,
        parse=parse_count,
    )
    scheduling_policy: str = option(
        "priority", "Whether a request's priority counts, or only its arrival (fcfs).", choices=("priority", "fcfs")
    )
    gpu_memory_utilization: float = option(0.9, "The share of each GPU's memory to use.", minimum=0.01, maximum=1)
    kv_cache_memory_bytes: int | None = option(None, "Each rank's KV cache, such as 4Gi.", minimum=1, parse=parse_size)
    enable_prefix_caching: bool = option(True, "Reuse the cache of prompts that begin alike.")
    enforce_eager: bool = option(False, "Do not capture decode steps as graphs.")
    language_model_only: bool = option(False, "Neither build nor read a vision tower.")
    speculative_config: Speculation | None = option(
        None, 'JSON: {"model": DRAFT}, {"method": "mtp"} or {"method": "ngram"}.', parse=_parse_speculation
    )
    enable_lora: bool = option(False, "Without --lora-modules: set slots aside for adapters that come later.")
    lora_modules: tuple[str, ...] = option(
        (), "NAME=SOURCE: a LoRA adapter that clients ask for by NAME; may repeat.", parse=_parse_adapters
    )
    max_loras: int = option(8, "How many adapters are loaded at once. The others load on demand.", minimum=1)
    max_lora_rank: int | None = option(None, "Refuse adapters of a higher rank. Default: any rank.", minimum=1)
    verify: bool = option(True, "Prove the model's output before serving it.")
    verify_warn_only: bool = option(False, "Serve even if verification fails.")
    verify_checks: tuple[Check, ...] = option(
        (), "Checks of your own: a JSON list of {prompt or messages, contains, maxTokens}.", parse=_parse_checks
    )
    max_kl: float = option(0.1, "Verification: the most that the fast path may differ from the reference.", minimum=0)
    max_bits_per_byte: float = option(2.0, "Verification: the most that plain English may cost.", minimum=0)

    @property
    def adapter_sources(self) -> dict[str, str]:
        return dict(map(_name_and_source, self.lora_modules))

    def __post_init__(self) -> None:
        if self.ray_address and not re.fullmatch(r".+:[0-9]{1,5}", self.ray_address):
            raise OptionError(f"--ray-address must be HOST:PORT, not {self.ray_address!r:.200}.")
        if self.ray_address and self.distributed_executor_backend == "mp":
            raise OptionError("--ray-address needs Ray. Leave --distributed-executor-backend at auto.")
        if self.runner == "generate" and self.convert != "auto":
            raise OptionError(f"--convert {self.convert} needs --runner pooling, not generate.")


@dataclass(frozen=True)
class TextOptions:
    """Which chat template and sampling defaults a replica has."""

    chat_template: str | None = option(None, "A Jinja chat template, or a file that holds one.", parse=os.fspath)
    default_chat_template_kwargs: dict[str, Any] | None = option(
        None, "JSON: the template's variables, where a request gives none.", parse=parse_object
    )
    generation_config: str = option(
        "auto", "Where sampling defaults come from: auto (the model), vllm (nowhere), or a folder.", parse=os.fspath
    )
    override_generation_config: dict[str, Any] | None = option(
        None, 'JSON: changes to those defaults, such as {"temperature": 0.6}.', parse=parse_object
    )

    @property
    def own_sampling(self) -> bool:
        """Whether the sampling defaults are the model's."""
        return self.generation_config in ("auto", "config")  # deployments in the wild say "config"

    def __post_init__(self) -> None:
        flag = self.generation_config
        if not (self.own_sampling or flag == "vllm" or os.path.isfile(f"{flag}/generation_config.json")):
            remedy = "Give auto, vllm, or a folder with a generation_config.json."
            raise OptionError(f"--generation-config {flag!r} is not there. {remedy}")


def make_options(model: str | os.PathLike[str], **keywords: Any) -> EngineOptions:
    if not isinstance(model, str | os.PathLike):
        raise OptionError(f"The model must be a path or a hub id, not {model!r}.")
    return build(EngineOptions, {"model": os.fspath(model), **keywords}, spell=str)
