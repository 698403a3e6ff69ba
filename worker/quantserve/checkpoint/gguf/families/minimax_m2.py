"""MiniMax-M2."""

from quantserve.checkpoint.gguf.names import ATTENTION, FFN_NORM, QK_NORMS, Names, Table, experts
from quantserve.checkpoint.gguf.stored_model import StoredModel
from quantserve.checkpoint.gguf.usual_keys import SIGMOID, Json, read_decoder, read_ungrouped_experts

ARCHITECTURES = ("minimax-m2",)

_LAYER: Table = {
    **ATTENTION,
    **QK_NORMS,
    **FFN_NORM,
    **experts("block_sparse_moe.experts", "block_sparse_moe.gate"),
    "exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias",
}


def read(stored: StoredModel) -> tuple[Json, Names]:
    config = read_decoder(stored, "minimax_m2") | read_ungrouped_experts(stored, SIGMOID)
    config["intermediate_size"] = stored.size("expert_feed_forward_length")
    return config, Names(layer=_LAYER)
