"""Nemotron-H and Nemotron 3. A layer's kind shows in which of its sizes is not 0.

The rows of q and k are stored in pairs, as Llama's are. Without RoPE that changes no score, so they stay so.
"""

from quantserve.checkpoint.gguf.names import MODEL, Names, Shape, Table, Target, experts, mlp
from quantserve.checkpoint.gguf.stored_model import StoredModel
from quantserve.checkpoint.gguf.usual_keys import (
    Json,
    read_grouped_experts,
    read_head_dim,
    read_model,
    read_recurrent_heads,
)
from quantserve.checkpoint.rearranged import Values

ARCHITECTURES = ("nemotron_h", "nemotron_h_moe")

_MODEL: Table = {**MODEL, "token_embd": "model.embeddings", "output_norm": "model.norm_f"}
_LAYER: Table = {
    "attn_norm": "norm",
    "attn_q": "mixer.q_proj",
    "attn_k": "mixer.k_proj",
    "attn_v": "mixer.v_proj",
    "attn_output": "mixer.o_proj",
    "ssm_in": "mixer.in_proj",
    "ssm_conv1d.weight": Target("mixer.conv1d.weight", Shape.CONVOLUTION),
    "ssm_conv1d.bias": "mixer.conv1d.bias",
    "ssm_dt.bias": "mixer.dt_bias",
    "ssm_a": Target("mixer.A_log", Shape.VECTOR, values=Values.NEGATED_EXP),
    "ssm_d": Target("mixer.D", Shape.VECTOR),
    "ssm_norm": Target("mixer.norm", Shape.VECTOR),
    "ssm_out": "mixer.out_proj",
    **mlp("mixer"),
    **experts("mixer.experts", "mixer.gate"),
    **mlp("mixer.shared_experts", "_shexp"),
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}
_EPS_KEYS = ("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon")


def read(stored: StoredModel) -> tuple[Json, Names]:
    stored.ignore("rope.dimension_count", "rope.freq_base", *_EPS_KEYS)
    config = read_model(stored, "nemotron_h", next(filter(stored.has, _EPS_KEYS), _EPS_KEYS[0])) | _read_mamba(stored)
    config["layer_norm_epsilon"] = config.pop("rms_norm_eps")
    kv_heads, widths = stored.by_layer("attention.head_count_kv"), stored.by_layer("feed_forward_length")
    has_experts = stored.architecture == "nemotron_h_moe"
    config |= {
        "layer_types": [_kind(heads, width, has_experts) for heads, width in zip(kv_heads, widths, strict=True)],
        "head_dim": read_head_dim(stored),
        "num_key_value_heads": stored.same("attention.head_count_kv", [heads for heads in kv_heads if heads], 1),
        "intermediate_size": stored.same("feed_forward_length", [width for width in widths if width], 1),
    }
    if has_experts:
        stored.ignore("expert_shared_count")  # the width below is that of them all
        config |= read_grouped_experts(stored) | {
            "moe_shared_expert_intermediate_size": stored.size("expert_shared_feed_forward_length"),
            "moe_latent_size": stored.size("moe_latent_size", 0, least=0) or None,
        }
    return config, Names(layer=_LAYER, model=_MODEL)


def _kind(kv_heads: int, width: int, has_experts: bool) -> str:
    if kv_heads:
        return "attention"
    if width:
        return "moe" if has_experts else "mlp"
    return "mamba"


def _read_mamba(stored: StoredModel) -> Json:
    heads, head_dim = read_recurrent_heads(stored)
    return {
        "mamba_num_heads": heads,
        "mamba_head_dim": head_dim,
        "n_groups": stored.size("ssm.group_count"),
        "ssm_state_size": stored.size("ssm.state_size"),
        "conv_kernel": stored.size("ssm.conv_kernel"),
        "use_conv_bias": stored.in_any_layer("ssm_conv1d.bias"),
        "use_bias": stored.in_any_layer("ssm_in.bias"),
    }
