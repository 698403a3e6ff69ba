"""Llama, which to GGUF is also Mistral, without its window, and Mixtral."""

from quantserve.checkpoint.gguf.names import ATTENTION, FFN_NORM, Names, experts, mlp, paired_queries_and_keys
from quantserve.checkpoint.gguf.stored_model import StoredModel
from quantserve.checkpoint.gguf.usual_keys import Json, read_decoder, read_ungrouped_experts, with_divisors

ARCHITECTURES = ("llama",)


def read(stored: StoredModel) -> tuple[Json, Names]:
    return read_llama(stored, "llama", "mixtral")


def read_llama(stored: StoredModel, dense_type: str, experts_type: str) -> tuple[Json, Names]:
    if stored.size("expert_count", 0, least=0):
        config = read_decoder(stored, experts_type) | read_ungrouped_experts(stored)
        feed_forward = experts("block_sparse_moe.experts", "block_sparse_moe.gate")
    else:
        stored.ignore("expert_used_count")
        config = read_decoder(stored, dense_type)
        feed_forward = mlp()
    config["rope_parameters"] = with_divisors(stored, config["rope_parameters"])
    layer = {**ATTENTION, **paired_queries_and_keys(config["head_dim"]), **FFN_NORM, **feed_forward}
    return config, Names(layer=layer)
