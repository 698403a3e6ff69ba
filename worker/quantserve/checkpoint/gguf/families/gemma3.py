"""Gemma 3: norms hold 1 + w, and the scale of attention's scores is not stored."""

from quantserve.checkpoint.gguf.names import ATTENTION, MODEL, QK_NORMS, Names, Table, mlp, plus_one
from quantserve.checkpoint.gguf.stored_model import StoredModel
from quantserve.checkpoint.gguf.usual_keys import Json, layer_types, read_decoder

ARCHITECTURES = ("gemma3",)

LAYER: Table = {
    **ATTENTION,
    **QK_NORMS,
    **mlp(),
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
PATTERN = "attention.sliding_window_pattern"

_LAYERS_OF_27B = 62


def read(stored: StoredModel) -> tuple[Json, Names]:
    config = read_decoder(stored, "gemma3_text")
    window = stored.size("attention.sliding_window", 0, least=0) or None
    if window is None:
        config["sliding_window_pattern"] = 1
    elif stored.is_list(PATTERN):
        config["layer_types"] = layer_types(stored.by_layer(PATTERN))
    else:
        config["sliding_window_pattern"] = stored.size(PATTERN, 6)
    config |= {
        "sliding_window": window,
        "query_pre_attn_scalar": config["head_dim"],
        "final_logit_softcapping": stored.number("final_logit_softcapping", 0) or None,
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": {"rope_theta": stored.number("rope.freq_base_swa", 1e4)},
        },
    }
    if stored.depth == _LAYERS_OF_27B:  # the one size that differs, which llama.cpp too knows by its depth
        config["query_pre_attn_scalar"] = config["hidden_size"] // config["num_attention_heads"]
    return config, Names(layer=plus_one(LAYER), model=plus_one(MODEL))
