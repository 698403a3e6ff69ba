"""gpt-oss: each expert's gate and up are apart, and the gate's clamp is not stored."""

from quantserve.checkpoint.gguf.names import ATTENTION, POST_ATTENTION_NORM, Names, Table, experts
from quantserve.checkpoint.gguf.stored_model import StoredModel
from quantserve.checkpoint.gguf.usual_keys import Json, read_decoder, read_ungrouped_experts

ARCHITECTURES = ("gpt-oss",)

_LAYER: Table = {
    **ATTENTION,
    "attn_sinks.weight": "self_attn.sinks",
    **POST_ATTENTION_NORM,
    **experts(router="mlp.router"),
}


def read(stored: StoredModel) -> tuple[Json, Names]:
    config = read_decoder(stored, "gpt_oss") | read_ungrouped_experts(stored)
    config["intermediate_size"] = stored.size("expert_feed_forward_length")
    config["sliding_window"] = stored.size("attention.sliding_window")
    config["rope_parameters"]["truncate"] = False  # it has no key, and is how gpt-oss was trained
    return config, Names(layer=_LAYER)
