"""Qwen2, Qwen3 and Qwen3-MoE, and the language models of those that see."""

from quantserve.checkpoint.gguf.names import ATTENTION, FFN_NORM, QK_NORMS, Names, experts, mlp
from quantserve.checkpoint.gguf.stored_model import StoredModel
from quantserve.checkpoint.gguf.usual_keys import Json, ignore_image_keys, read_decoder, read_ungrouped_experts

_MODEL_TYPES = {
    "qwen2": "qwen2",
    "qwen2vl": "qwen2",
    "qwen3": "qwen3",
    "qwen3vl": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen3vlmoe": "qwen3_moe",
}
ARCHITECTURES = tuple(_MODEL_TYPES)


def read(stored: StoredModel) -> tuple[Json, Names]:
    config = read_decoder(stored, _MODEL_TYPES[stored.architecture])
    if "vl" in stored.architecture:
        ignore_image_keys(stored)
    if config["model_type"] != "qwen3_moe":
        return config, Names(layer={**ATTENTION, **QK_NORMS, **FFN_NORM, **mlp()})
    config |= read_ungrouped_experts(stored)
    config["moe_intermediate_size"] = stored.size("expert_feed_forward_length")
    config["norm_topk_prob"] = True  # it has no key, and llama.cpp always normalizes
    return config, Names(layer={**ATTENTION, **QK_NORMS, **FFN_NORM, **experts()})
