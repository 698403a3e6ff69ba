"""GLM-4.5 to 4.7, with the MTP head if the file has it."""

from quantserve.checkpoint.gguf.families.deepseek import FEED_FORWARD, read_feed_forward
from quantserve.checkpoint.gguf.names import ATTENTION, NUMBERED_MTP, POST_ATTENTION_NORM, QK_NORMS, Names, Table
from quantserve.checkpoint.gguf.stored_model import StoredModel
from quantserve.checkpoint.gguf.usual_keys import Json, read_decoder

ARCHITECTURES = ("glm4moe",)

_LAYER: Table = {**ATTENTION, **QK_NORMS, **POST_ATTENTION_NORM, **FEED_FORWARD, **NUMBERED_MTP}


def read(stored: StoredModel) -> tuple[Json, Names]:
    config = read_decoder(stored, "glm4_moe") | read_feed_forward(stored)
    config["attention_bias"] = stored.in_any_layer("attn_q.bias") or stored.in_any_layer("attn_qkv.bias")
    config["use_qk_norm"] = stored.in_any_layer("attn_q_norm.weight")
    return config, Names(layer=_LAYER, mtp_layer=f"model.layers.{stored.depth}")
