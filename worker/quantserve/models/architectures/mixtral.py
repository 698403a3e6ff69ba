"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from quantserve.models.blocks.attention.read import read_attention, read_head_dim, read_window
from quantserve.models.blocks.experts.read import read_expert_count, read_experts, read_routing
from quantserve.models.blocks.experts.spec import ExpertsSpec
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.rope import read_rope
from quantserve_kernels.routing import Scoring

NAMES = ("MixtralForCausalLM",)
MODEL_TYPES = ("mixtral",)


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    config = config.with_defaults(
        max_position_embeddings=131072, num_experts_per_tok=2, rms_norm_eps=1e-5, rope_theta=1e6
    )
    decoder = Decoder(config=config, inventory=inventory)
    rope = read_rope(config, read_head_dim(config))
    layers = []
    for index in range(decoder.depth):
        module = decoder.layer_module(index)
        attention = read_attention(decoder, f"{module}.self_attn", rope=rope, window=read_window(config))
        experts = read_mixtral_experts(decoder, experts_module(inventory, module), Scoring.SOFTMAX)
        layers.append(decoder.layer(index, module, attention, experts))
    return decoder.model(layers)


def experts_module(inventory: Inventory, layer: str) -> str:
    """The published name, or the one that transformers 5 has in memory and may save."""
    return inventory.first_held(f"{layer}.block_sparse_moe", f"{layer}.mlp")


def read_mixtral_experts(decoder: Decoder, module: str, scoring: Scoring) -> ExpertsSpec:
    config = decoder.config
    count = read_expert_count(config, "num_experts", "num_local_experts")
    routing = read_routing(config, count, scoring, normalize=True)
    return read_experts(decoder, module, count=count, width=config.size("intermediate_size"), routing=routing)
