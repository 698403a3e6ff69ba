"""Gemma 4: keys with a value for each layer, and a tensor that tells which of RoPE's pairs turn."""

from quantserve.checkpoint.gguf.families import gemma3
from quantserve.checkpoint.gguf.names import MODEL, Names, Table, experts
from quantserve.checkpoint.gguf.stored_model import StoredModel, misshapen
from quantserve.checkpoint.gguf.usual_keys import (
    Json,
    layer_types,
    read_head_dim,
    read_model,
    read_ungrouped_experts,
    share_of,
)

ARCHITECTURES = ("gemma4",)

_MODEL: Table = {
    **MODEL,
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_LAYER: Table = {
    **gemma3.LAYER,
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    **experts("experts", "router.proj"),
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}
_STILL = 1e29  # a pair that does not turn has a divisor of 1e30


def read(stored: StoredModel) -> tuple[Json, Names]:
    windowed = stored.by_layer(gemma3.PATTERN)
    if windowed[-1]:
        raise stored.unsupported(gemma3.PATTERN, "the last layer must have full attention")
    config = read_model(stored, "gemma4_text") | _read_attention(stored, windowed) | _read_mlp(stored)
    config |= {
        "layer_types": layer_types(windowed),
        "final_logit_softcapping": stored.number("final_logit_softcapping", 0) or None,
        "hidden_size_per_layer_input": stored.size("embedding_length_per_layer_input", least=0),
    }
    if config["hidden_size_per_layer_input"]:
        config["vocab_size_per_layer_input"] = stored.rows("per_layer_token_embd.weight")
    if stored.in_any_layer("ffn_gate_inp.weight"):
        routing = read_ungrouped_experts(stored)
        config |= {
            "enable_moe_block": True,
            "num_experts": routing["num_local_experts"],
            "top_k_experts": routing["num_experts_per_tok"],
            "moe_intermediate_size": stored.size("expert_feed_forward_length"),
        }
    else:
        stored.ignore("expert_count", "expert_used_count", "expert_feed_forward_length")
    return config, Names(layer=_LAYER, model=_MODEL)


def _read_attention(stored: StoredModel, windowed: list[int]) -> Json:
    full_dim, window_dim = read_head_dim(stored), stored.size("attention.key_length_swa")
    stored.expect("attention.value_length_swa", window_dim)
    stored.expect("rope.dimension_count", full_dim)
    stored.expect("rope.dimension_count_swa", window_dim)
    kv_heads = stored.by_layer("attention.head_count_kv")
    first_full = next(number for number, has_window in enumerate(windowed) if not has_window)
    has_values = any(f"blk.{first_full}.{name}.weight" in stored.tensors for name in ("attn_v", "attn_qkv"))
    by_layer = {
        str(number): {"head_dim": window_dim if has_window else full_dim, "num_key_value_heads": kv_heads[number]}
        for number, has_window in enumerate(windowed)
    }
    full_rope = {
        "rope_type": "proportional",
        "rope_theta": stored.number("rope.freq_base"),
        "partial_rotary_factor": _turning_share(stored, full_dim),
    }
    return {
        "per_layer_config": by_layer,
        "attention_k_eq_v": not has_values,
        "sliding_window": stored.size("attention.sliding_window"),
        "rope_parameters": {
            "full_attention": full_rope,
            "sliding_attention": {"rope_theta": stored.number("rope.freq_base_swa", 1e4)},
        },
    }


def _turning_share(stored: StoredModel, head_dim: int) -> float:
    tensor = stored.tensor("rope_freqs.weight")
    divisors = stored.take_factors("rope_freqs.weight")
    turning = divisors.count(1)
    if 2 * len(divisors) != head_dim or not all(divisor > _STILL for divisor in divisors[turning:]):
        raise misshapen("rope_freqs.weight", tensor, f"{head_dim // 2} divisors, first of 1 and then of 1e30")
    return share_of(2 * turning, head_dim)


def _read_mlp(stored: StoredModel) -> Json:
    """The layers that share a cache may have twice the width."""
    shared = stored.size("attention.shared_kv_layers", 0, least=0, most=stored.depth - 1)
    widths = stored.by_layer("feed_forward_length")
    own = stored.depth - shared
    width = stored.same("feed_forward_length", widths[:own], 0)
    shared_width = stored.same("feed_forward_length", widths[own:], width)
    if shared_width not in (width, 2 * width):
        raise stored.unsupported("feed_forward_length", "the last layers can only be as wide, or twice as wide")
    return {"num_kv_shared_layers": shared, "intermediate_size": width, "use_double_wide_mlp": shared_width > width}
