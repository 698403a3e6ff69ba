"""The keys that most architectures share, as the keys of a config."""

from __future__ import annotations

from typing import Any

from quantserve.checkpoint.gguf.stored_model import USE_SAFETENSORS, StoredModel
from quantserve.errors import CheckpointError

Json = dict[str, Any]

SOFTMAX, SIGMOID = 1, 2  # of expert_gating_func
YARN_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"

# The tensors show the first two. The others change nothing in these architectures, but for one in Granite.
_IDLE_KEYS = (
    "vocab_size",
    "expert_shared_feed_forward_length",
    "rope.scaling.finetuned",
    "tensor_data_layout",
    "use_parallel_residual",
)


def read_model(stored: StoredModel, model_type: str, eps_key: str = "attention.layer_norm_rms_epsilon") -> Json:
    """What every decoder has."""
    stored.expect("attention.causal", True)
    stored.expect("pooling_type", 0)  # any other is an embedding model's or a reranker's
    stored.ignore(*_IDLE_KEYS)
    if not any(name.startswith("blk.0.") for name in stored.tensors):
        message = f"The GGUF file has no first layer: it may hold only an MTP head or a vocabulary. {USE_SAFETENSORS}"
        raise CheckpointError.of("missing_tensor", message)
    return {
        "model_type": model_type,
        "num_hidden_layers": stored.depth,
        "hidden_size": stored.size("embedding_length"),
        "num_attention_heads": stored.size("attention.head_count"),
        "max_position_embeddings": stored.size("context_length"),
        "rms_norm_eps": stored.number(eps_key),
        "vocab_size": stored.rows("token_embd.weight"),
        "tie_word_embeddings": "output.weight" not in stored.tensors,
        "attention_bias": stored.in_any_layer("attn_output.bias"),
        "mlp_bias": stored.in_any_layer("ffn_down.bias"),
    }


def read_decoder(stored: StoredModel, model_type: str) -> Json:
    """One whose layers all have the same heads, RoPE and MLP."""
    config = read_model(stored, model_type)
    head_dim = read_head_dim(stored)
    return config | {
        "head_dim": head_dim,
        "num_key_value_heads": stored.size("attention.head_count_kv", config["num_attention_heads"]),
        "intermediate_size": stored.size("feed_forward_length", 0, least=0),  # a model of experts may have none
        "rope_parameters": read_rope(stored, head_dim),
    }


def read_head_dim(stored: StoredModel) -> int:
    implied = stored.size("embedding_length") // stored.size("attention.head_count")
    head_dim = stored.size("attention.key_length", implied)
    stored.expect("attention.value_length", head_dim)
    return head_dim


def read_rope(stored: StoredModel, head_dim: int) -> Json:
    rotated = stored.size("rope.dimension_count", head_dim, most=head_dim)
    rope = {"rope_theta": stored.number("rope.freq_base", 1e4), "partial_rotary_factor": share_of(rotated, head_dim)}
    return rope | _read_scaling(stored)


def share_of(part: int, whole: int) -> float:
    """Transformers rounds `share * whole` down, so a share that came out just too small is nudged up."""
    share = part / whole
    return share if int(share * whole) == part else share + 1e-9


def _read_scaling(stored: StoredModel) -> Json:
    kind = stored.choice("rope.scaling.type", ("none", "linear", "yarn"), "linear")
    factor = stored.number("rope.scaling.factor", stored.number("rope.scale_linear", 0))  # its older name
    if kind == "yarn":
        stored.expect("rope.scaling.yarn_ext_factor", 1)
        return {
            "rope_type": "yarn",
            "factor": factor or 1.0,
            "original_max_position_embeddings": read_trained_context(stored),
            "beta_fast": stored.number("rope.scaling.yarn_beta_fast", 32),
            "beta_slow": stored.number("rope.scaling.yarn_beta_slow", 1),
        }
    stored.ignore("rope.scaling.original_context_length")
    if kind == "linear" and factor not in (0, 1):
        return {"rope_type": "linear", "factor": factor}
    return {"rope_type": "default"}


def read_trained_context(stored: StoredModel) -> int:
    return stored.size("rope.scaling.original_context_length", stored.size("context_length"))


def with_divisors(stored: StoredModel, rope: Json) -> Json:
    """Llama 3's scaling is stored as its result. Beside another scaling, the tensor is left to be refused."""
    if "rope_freqs.weight" not in stored.tensors or rope["rope_type"] != "default":
        return rope
    return rope | {"rope_type": "divided", "divisors": stored.take_factors("rope_freqs.weight")}


def ignore_image_keys(stored: StoredModel) -> None:
    """The tower is another file. Without images every axis of RoPE has the same position."""
    stored.ignore("rope.dimension_sections", "n_deepstack_layers")


def read_experts(stored: StoredModel, gating: int = SOFTMAX) -> Json:
    stored.expect("expert_gating_func", gating)
    return {"num_local_experts": stored.size("expert_count"), "num_experts_per_tok": stored.size("expert_used_count")}


def read_ungrouped_experts(stored: StoredModel, gating: int = SOFTMAX) -> Json:
    stored.choice("expert_group_count", (0, 1), 0)
    stored.ignore("expert_group_used_count")
    return read_experts(stored, gating)


def read_grouped_experts(stored: StoredModel, gating: int = SIGMOID) -> Json:
    """DeepSeek-V3's router. In these keys 0 means that there are no groups, or no scale."""
    return read_experts(stored, gating) | {
        "moe_intermediate_size": stored.size("expert_feed_forward_length"),
        "n_group": stored.size("expert_group_count", 0, least=0) or 1,
        "topk_group": stored.size("expert_group_used_count", 0, least=0) or 1,
        "norm_topk_prob": stored.flag("expert_weights_norm", False),
        "routed_scaling_factor": stored.number("expert_weights_scale", 0) or 1.0,
    }


def read_recurrent_heads(stored: StoredModel) -> tuple[int, int]:
    """Their number, which is kept under the name of something else, and their size."""
    heads = stored.size("ssm.time_step_rank")
    head_dim, rest = divmod(stored.size("ssm.inner_size"), heads)
    if rest:
        raise stored.invalid("ssm.inner_size", "a multiple of ssm.time_step_rank")
    return heads, head_dim


def layer_types(windowed: list[int]) -> list[str]:
    return ["sliding_attention" if has_window else "full_attention" for has_window in windowed]
