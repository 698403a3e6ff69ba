"""Qwen3-MoE: Qwen3 with a mixture of experts in place of most MLPs."""

from quantserve.models.architectures.qwen3 import describe_qwen3
from quantserve.models.blocks.attention.read import read_head_dim, read_window
from quantserve.models.blocks.experts.read import read_expert_count, read_experts, read_routing
from quantserve.models.blocks.mlp.spec import read_mlp
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.layer import BlockSpec
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.rope import read_rope
from quantserve_kernels.routing import Scoring

NAMES = ("Qwen3MoeForCausalLM",)
MODEL_TYPES = ("qwen3_moe",)


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    config = config.with_defaults(max_position_embeddings=32768, num_experts_per_tok=8)
    config = config.if_absent(sliding_window=4096)
    decoder = Decoder(config=config, inventory=inventory)
    rope = read_rope(config, read_head_dim(config))
    window = read_window(config) if config.flag("use_sliding_window") else None  # in every layer, unlike Qwen3's
    return describe_qwen3(decoder, rope, [window] * decoder.depth, _read_feed_forward)


def is_dense(config: Config, index: int) -> bool:
    """Whether a layer has a plain MLP."""
    if index in config.items("mlp_only_layers", int, []):
        return True
    return (index + 1) % config.size("decoder_sparse_step", 1) != 0


def _read_feed_forward(decoder: Decoder, index: int, module: str) -> BlockSpec:
    config = decoder.config
    if is_dense(config, index):
        return read_mlp(decoder, module)
    count = read_expert_count(config, "num_local_experts", "num_experts")
    routing = read_routing(config, count, Scoring.SOFTMAX, normalize=config.flag("norm_topk_prob"))
    return read_experts(decoder, module, count=count, width=config.size("moe_intermediate_size"), routing=routing)
