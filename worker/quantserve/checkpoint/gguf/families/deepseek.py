"""DeepSeek-V3, Kimi K2 and Mistral 4: newer files cut `kv_b_proj` in two, and transpose its keys' half."""

from quantserve.checkpoint.gguf.names import FFN_NORM, Names, Table, experts, mlp
from quantserve.checkpoint.gguf.stored_model import StoredModel
from quantserve.checkpoint.gguf.usual_keys import (
    SIGMOID,
    SOFTMAX,
    YARN_LOG_MULTIPLIER,
    Json,
    read_grouped_experts,
    read_model,
    read_rope,
    read_trained_context,
)

ARCHITECTURES = ("deepseek2", "mistral4")

FEED_FORWARD: Table = {
    **mlp(),
    **experts(),
    **mlp("mlp.shared_experts", "_shexp"),
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
}
_LAYER: Table = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "attn_k_b.weight": "self_attn.kv_b_proj.transposed_keys",
    "attn_v_b.weight": "self_attn.kv_b_proj.values",
    "attn_output": "self_attn.o_proj",
    **FFN_NORM,
    **FEED_FORWARD,
}
_MISTRAL_QUERY_SCALE = 0.1  # transformers' default for Mistral 4, since the converter leaves it out
_V3_SIZES = {"num_hidden_layers": 61, "hidden_size": 7168, "num_local_experts": 256}
_V3_GROUPS = {"n_group": 8, "topk_group": 4}


def read(stored: StoredModel) -> tuple[Json, Names]:
    if stored.architecture == "mistral4":
        config = read_model(stored, "mistral4") | _read_attention(stored) | read_feed_forward(stored, SOFTMAX)
        config["rope_parameters"] |= {
            "mscale": 1.0,
            "llama_4_scaling_beta": stored.number("attention.temperature_scale", _MISTRAL_QUERY_SCALE),
            "original_max_position_embeddings": read_trained_context(stored),
        }
        return config, Names(layer=_LAYER)
    if not stored.has("expert_gating_func"):
        raise stored.unsupported("expert_gating_func", "of this architecture only DeepSeek-V3's sigmoid router is run")
    config = read_model(stored, "deepseek_v3") | _read_attention(stored) | read_feed_forward(stored)
    if not stored.has("expert_group_count") and _V3_SIZES.items() <= config.items():
        config |= _V3_GROUPS  # older converters leave out the groups that V3 and R1 were trained with
    return config, Names(layer=_LAYER)


def read_feed_forward(stored: StoredModel, gating: int = SIGMOID) -> Json:
    return read_grouped_experts(stored, gating) | {
        "intermediate_size": stored.size("feed_forward_length"),
        "first_k_dense_replace": stored.size("leading_dense_block_count", 0, least=0),
        "n_shared_experts": stored.size("expert_shared_count"),
    }


def _read_attention(stored: StoredModel) -> Json:
    latent, rope_dim = stored.size("attention.kv_lora_rank"), stored.size("rope.dimension_count")
    key_dim, value_dim = _read_head_sizes(stored, latent, rope_dim)
    rope = read_rope(stored, rope_dim)
    del rope["partial_rotary_factor"]
    # The key holds a tenth of mscale_all_dim. mscale has none, and DeepSeek and Kimi set the two alike.
    rope["mscale"] = rope["mscale_all_dim"] = 10 * stored.number(YARN_LOG_MULTIPLIER, 0)
    return {
        "q_lora_rank": stored.size("attention.q_lora_rank", 0, least=0) or None,
        "kv_lora_rank": latent,
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": key_dim - rope_dim,
        "v_head_dim": value_dim,
        "rope_parameters": rope,
    }


def _read_head_sizes(stored: StoredModel, latent: int, rope_dim: int) -> tuple[int, int]:
    """Of a head's keys and values."""
    if stored.in_any_layer("attn_kv_b.weight") and not stored.has("attention.key_length_mla"):
        stored.expect("attention.head_count_kv", stored.size("attention.head_count"))
        return stored.size("attention.key_length", least=rope_dim + 1), stored.size("attention.value_length")
    # Here the usual keys describe the cache, as one head that holds the latent. Those with `_mla` are the model's.
    stored.expect("attention.head_count_kv", 1)
    stored.expect("attention.key_length", latent + rope_dim)
    stored.expect("attention.value_length", latent)
    return stored.size("attention.key_length_mla", least=rope_dim + 1), stored.size("attention.value_length_mla")
