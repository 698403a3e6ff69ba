"""Granite and GraniteMoE: Llama's layout, with four multipliers."""

from dataclasses import replace

from quantserve.checkpoint.gguf.families.llama import read_llama
from quantserve.checkpoint.gguf.names import Names
from quantserve.checkpoint.gguf.stored_model import StoredModel
from quantserve.checkpoint.gguf.usual_keys import Json

ARCHITECTURES = ("granite", "granitemoe")


def read(stored: StoredModel) -> tuple[Json, Names]:
    stored.expect("rope.scaling.finetuned", True)  # in this architecture, false turns RoPE off
    config, names = read_llama(stored, "granite", "granitemoe")
    config |= {  # 0 means that there is none
        "attention_multiplier": stored.number("attention.scale", 0) or None,
        "embedding_multiplier": stored.number("embedding_scale", 0) or None,
        "residual_multiplier": stored.number("residual_scale", 0) or None,
        "logits_scaling": stored.number("logit_scale"),
    }
    return config, replace(names, layer={**names.layer, "ffn_gate_inp": "block_sparse_moe.router"})
