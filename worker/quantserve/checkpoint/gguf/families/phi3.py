"""Phi-3 and Phi-4: the projections stay fused, and LongRoPE's factors are tensors."""

from quantserve.checkpoint.gguf.names import FFN_NORM, Names, Table
from quantserve.checkpoint.gguf.stored_model import StoredModel
from quantserve.checkpoint.gguf.usual_keys import Json, read_decoder, read_trained_context

ARCHITECTURES = ("phi3",)

_LAYER: Table = {
    "attn_norm": "input_layernorm",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    **FFN_NORM,
    "ffn_up": "mlp.gate_up_proj",
    "ffn_down": "mlp.down_proj",
}


def read(stored: StoredModel) -> tuple[Json, Names]:
    config = read_decoder(stored, "phi3")
    config["sliding_window"] = stored.size("attention.sliding_window", 0, least=0) or None
    config["original_max_position_embeddings"] = read_trained_context(stored)
    if "rope_factors_long.weight" in stored.tensors and config["rope_parameters"]["rope_type"] == "default":
        config["rope_parameters"] |= {
            "rope_type": "longrope",
            "long_factor": stored.take_factors("rope_factors_long.weight"),
            "short_factor": stored.take_factors("rope_factors_short.weight"),
            "attention_factor": stored.number("rope.scaling.attn_factor", 1),
        }
    return config, Names(layer=_LAYER)
