"""Ministral 3 and Mistral Small 3: Llama's layout, and perhaps queries that grow with their position."""

from quantserve.checkpoint.gguf.families.llama import read_llama
from quantserve.checkpoint.gguf.names import Names
from quantserve.checkpoint.gguf.stored_model import StoredModel
from quantserve.checkpoint.gguf.usual_keys import YARN_LOG_MULTIPLIER, Json, read_trained_context

ARCHITECTURES = ("mistral3",)


def read(stored: StoredModel) -> tuple[Json, Names]:
    stored.expect("expert_count", 0)
    config, names = read_llama(stored, "ministral3", "ministral3")
    config["rope_parameters"] |= {
        "mscale": 1.0,  # it has no key, and llama.cpp assumes this
        "mscale_all_dim": stored.number(YARN_LOG_MULTIPLIER, 0),
        "llama_4_scaling_beta": stored.number("attention.temperature_scale", 0),
        "original_max_position_embeddings": read_trained_context(stored),
    }
    if not config["rope_parameters"]["llama_4_scaling_beta"]:
        config |= {"model_type": "mistral", "sliding_window": None}
    return config, names
