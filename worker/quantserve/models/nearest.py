"""For an architecture that we lack: what its config and tensor names show that it needs, and the nearest family."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

_BLOCK = 4  # a whole kind of block counts for more than all of a layer's details


@dataclass(frozen=True)
class _Trait:
    name: str
    tensors: str = ""  # searched for in the language model's tensor names, whose numbers read `0`
    keys: str = ""  # of config.json; any one that is set shows it
    unless: str = ""  # a key that gives those another meaning
    weight: int = 1  # in the distance between two architectures


_LACKING = (
    _Trait("a classification or reward head", r"^(score|classifier|v_head)\."),
    # ChatGLM calls its decoder `transformer.encoder`.
    _Trait("an encoder", r"(^|(?<!transformer)\.)encoder\.(layers?|block)\.0", "is_encoder_decoder"),
    _Trait("cross-attention", r"\.(cross_attn|crossattention|encoder_attn|EncDecAttention)\."),
    _Trait("an audio encoder", keys="audio_config audio_processor num_mel_bins"),
    _Trait("a sparse-attention indexer", r"\.indexer\.", "index_topk sparse_attention_config"),
    _Trait("compressed attention", r"\.compressor\.", "compress_ratios"),
    _Trait("chunked attention", keys="attention_chunk_size", unless="sliding_window"),
    _Trait("a soft cap on attention scores", keys="attn_logit_softcapping"),
    _Trait("Mamba-1 layers", r"\.x_proj[._]"),
    _Trait("Kimi Delta Attention", r"\.f_a_proj\."),
    _Trait("lightning attention", r"\.slope_rate$", "layernorm_linear_attention_alpha"),
    _Trait("RWKV layers", r"\.receptance\."),
    _Trait("RG-LRU layers", r"\.rg_lru\."),
    _Trait("short-convolution layers", r"\.conv\.conv\."),
    _Trait("several residual streams", r"\.altup\.|\.attn_hc\.", "hc_mult"),
    _Trait("layers of different shapes", keys="block_configs"),
    _Trait("LayerNorm", r"(\.ln_?[1f]|(input_|final_|\.)layer_?norm|LayerNorm|model\.norm)\.bias$", "layer_norm_eps"),
    _Trait("learned positions", r"(^|\.)(wpe|embed_positions|position_embeddings)\.weight"),
    _Trait("ALiBi", keys="alibi use_alibi"),
    _Trait("the xIELU activation", r"\.act_fn\.alpha_p$"),
)

_TRAITS = {
    "experts": _Trait("experts", r"\.experts\.|_moe\.", weight=_BLOCK),
    "latent": _Trait("latent attention", r"\.kv_a_proj_with_mqa\.", weight=2 * _BLOCK),
    "mamba": _Trait("Mamba layers", r"\.(mamba|mixer)\.A_log$", weight=3 * _BLOCK),
    "linear": _Trait("linear attention", r"\.linear_attn\.|\.f_a_proj\.|\.slope_rate$", weight=2 * _BLOCK),
    "vision": _Trait("a vision tower", keys="vision_config", weight=_BLOCK),
    "shared": _Trait("a shared expert", r"\.shared_(experts?|mlp)\."),
    "choice_bias": _Trait("a router with a choice bias", r"\.(e_score_correction|expert)_bias$"),
    "qk_norm": _Trait("q and k norms", r"\.q_(layer)?norm\."),
    "qkv_bias": _Trait("biases in attention", r"\.(q_proj|c_attn|query_key_value)\.bias$"),
    "fused": _Trait("fused q, k and v", r"\.(qkv_proj|c_attn|query_key_value)\."),
    "sinks": _Trait("attention sinks", r"\.(sinks|attention_sink_bias)$", weight=2),
    "post_norm": _Trait("a norm after each block", r"\.post_(feedforward|mlp)_layernorm\.", weight=2),
    "per_layer": _Trait("per-layer embeddings", r"\.embed_tokens_per_layer\.", weight=2),
    "multipliers": _Trait("Granite's multipliers", keys="residual_multiplier"),
}

# The traits of each family, by its model_type. Only some of its models have those with `?`. Ties go to the first.
FAMILIES = {
    "llama": "qkv_bias?",
    "mistral": "",
    "ministral3": "",
    "mistral3": "",
    "qwen2": "qkv_bias",
    "qwen3": "qk_norm",
    "phi3": "fused",
    "granite": "multipliers",
    "gemma3": "qk_norm post_norm vision?",
    "gemma4": "qk_norm post_norm vision? experts? per_layer?",
    "mixtral": "experts",
    "qwen3_moe": "experts qk_norm",
    "granitemoe": "experts multipliers",
    "minimax_m2": "experts choice_bias qk_norm",
    "glm4_moe": "experts shared choice_bias qkv_bias? qk_norm?",
    "gpt_oss": "experts qkv_bias sinks",
    "deepseek_v3": "latent experts shared choice_bias",
    "kimi_k25": "latent experts shared choice_bias",
    "mistral4": "latent experts shared",
    "nemotron_h": "mamba experts? shared? choice_bias?",
    "qwen3_next": "linear qk_norm experts shared",
    "qwen3_5": "linear qk_norm vision?",
    "qwen3_5_moe": "linear qk_norm experts shared vision?",
    "qwen2_5_vl": "vision qkv_bias",
    "qwen3_vl": "vision qk_norm",
    "qwen3_vl_moe": "vision qk_norm experts",
}

_TOWER = re.compile(r"vision|visual|audio|speech|image|projector")
_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
_KINSHIP = 2.5  # a name that begins alike outweighs two details


@dataclass(frozen=True, kw_only=True)
class Comparison:
    lacking: list[str]  # what the model needs and no family has
    nearest: str  # a model_type
    extra: list[str]  # what it has, and other families do, but not the nearest


def compare(config: Mapping[str, Any], tensors: Iterable[str], model_types: Collection[str]) -> Comparison:
    """`model_types` are those that can be offered."""
    keys = _set_keys(config)
    names = {re.sub(r"\.\d+\b", ".0", name) for name in tensors}
    text_names = "\n".join(name for name in names if not _TOWER.search(name))

    def shows(trait: _Trait) -> bool:
        if trait.tensors and re.search(trait.tensors, text_names, re.MULTILINE):
            return True
        return not keys.isdisjoint(trait.keys.split()) and trait.unless not in keys

    found = {key for key, trait in _TRAITS.items() if shows(trait)}
    own_type = str(config.get("model_type") or "").lower()
    offered = [family for family in FAMILIES if family in model_types]
    offered.sort(key=lambda family: not own_type.startswith(family))  # for ties
    nearest = min(offered, key=lambda family: _distance(found, own_type, family))
    extra = found - _possible(nearest)
    return Comparison(
        lacking=[trait.name for trait in _LACKING if shows(trait)],
        nearest=nearest,
        extra=[trait.name for key, trait in _TRAITS.items() if key in extra],
    )


def _set_keys(config: Mapping[str, Any]) -> set[str]:
    sections = [config, *(config[name] for name in _TEXT_SECTIONS if isinstance(config.get(name), dict))]
    return {key for section in sections for key, value in section.items() if value}


def _distance(found: set[str], own_type: str, family: str) -> float:
    certain = {key for key in FAMILIES[family].split() if not key.endswith("?")}
    differences = (found - _possible(family)) | (certain - found)
    distance: float = sum(_TRAITS[key].weight for key in differences)
    if _stem(own_type) == _stem(family):
        distance -= _KINSHIP
    return distance


def _possible(family: str) -> set[str]:
    return {key.removesuffix("?") for key in FAMILIES[family].split()}


def _stem(model_type: str) -> str:
    """`qwen` of `qwen2_moe`."""
    return re.split(r"[^a-z]", model_type)[0]
