"""Qwen3.5, its MoE, and Qwen3-Next: norms hold 1 + w, and the DeltaNet's value heads are in another order."""

from dataclasses import replace

from quantserve.checkpoint.gguf.names import (
    ATTENTION,
    MODEL,
    POST_ATTENTION_NORM,
    QK_NORMS,
    Names,
    Shape,
    Table,
    Target,
    experts,
    mlp,
    plus_one,
)
from quantserve.checkpoint.gguf.stored_model import StoredModel
from quantserve.checkpoint.gguf.usual_keys import (
    Json,
    ignore_image_keys,
    read_decoder,
    read_recurrent_heads,
    read_ungrouped_experts,
)
from quantserve.checkpoint.rearranged import Order, Values

_MODEL_TYPES = {"qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text", "qwen3next": "qwen3_next"}
ARCHITECTURES = tuple(_MODEL_TYPES)

_MTP: Table = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}
_EXPERTS: Table = {
    **experts(),
    **mlp("mlp.shared_expert", "_shexp"),
    "ffn_gate_inp_shexp": Target("mlp.shared_expert_gate", Shape.ROW),
}


def read(stored: StoredModel) -> tuple[Json, Names]:
    ignore_image_keys(stored)
    config = read_decoder(stored, _MODEL_TYPES[stored.architecture]) | _read_delta_net(stored)
    feed_forward = mlp()
    if stored.architecture != "qwen35":
        feed_forward = _EXPERTS
        config |= read_ungrouped_experts(stored)
        config["num_experts"] = config.pop("num_local_experts")
        config["moe_intermediate_size"] = stored.size("expert_feed_forward_length")
        config["shared_expert_intermediate_size"] = stored.size("expert_shared_feed_forward_length")
    delta_net = _delta_net_of_qwen3_next(config) if stored.architecture == "qwen3next" else _delta_net(config)
    layer = {**plus_one({**ATTENTION, **QK_NORMS, **POST_ATTENTION_NORM}), **delta_net, **feed_forward}
    return config, Names(layer=layer, model=plus_one({**MODEL, **_MTP}), mtp_layer="mtp.layers.0", gated_queries=True)


def _read_delta_net(stored: StoredModel) -> Json:
    heads, value_dim = read_recurrent_heads(stored)
    config: Json = {
        "linear_num_value_heads": heads,
        "linear_value_head_dim": value_dim,
        "linear_num_key_heads": stored.size("ssm.group_count", most=heads),
        "linear_key_head_dim": stored.size("ssm.state_size"),
        "linear_conv_kernel_dim": stored.size("ssm.conv_kernel"),
        "full_attention_interval": stored.size("full_attention_interval", 4),
    }
    if stored.has("attention.recurrent_layers"):
        recurrent = stored.by_layer("attention.recurrent_layers")
        config["layer_types"] = ["linear_attention" if each else "full_attention" for each in recurrent]
    return config


def _delta_net(config: Json) -> Table:
    """The value heads are stored as the first of each key head, then the second of each, and so on."""
    key_heads = config["linear_num_key_heads"]
    heads = Order(outer=key_heads, inner=config["linear_num_value_heads"] // key_heads)
    values = replace(heads, item=config["linear_value_head_dim"])
    channels = replace(values, start=2 * key_heads * config["linear_key_head_dim"])
    return {
        **_projections(heads=heads, values=values, channels=channels),
        "ssm_alpha": Target("linear_attn.in_proj_a", rows=heads),
        "ssm_beta": Target("linear_attn.in_proj_b", rows=heads),
    }


def _delta_net_of_qwen3_next(config: Json) -> Table:
    """Its heads keep their order, and q, k, v and z are laid out as Qwen3.5's. b and a still alternate by key head."""
    key_heads = config["linear_num_key_heads"]
    by_key_head = Order(outer=2, inner=key_heads, item=config["linear_num_value_heads"] // key_heads)
    return {**_projections(), "ssm_ba": Target("linear_attn.in_proj_b_a", rows=by_key_head)}


def _projections(heads: Order | None = None, values: Order | None = None, channels: Order | None = None) -> Table:
    return {
        "attn_qkv": Target("linear_attn.in_proj_qkv", rows=channels),
        "attn_gate": Target("linear_attn.in_proj_z", rows=values),
        "ssm_conv1d": Target("linear_attn.conv1d", Shape.CONVOLUTION, rows=channels),
        "ssm_a": Target("linear_attn.A_log", rows=heads, values=Values.NEGATED_EXP),
        "ssm_dt.bias": Target("linear_attn.dt_bias", rows=heads),
        "ssm_norm": "linear_attn.norm",
        "ssm_out": Target("linear_attn.out_proj", columns=values),
    }
