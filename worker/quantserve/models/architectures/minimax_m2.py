"""MiniMax-M2: Mixtral with a sigmoid router, and with q and k norms that each span all heads."""

from dataclasses import replace

from quantserve.models.architectures.mixtral import experts_module, read_mixtral_experts
from quantserve.models.blocks.attention.read import read_attention, read_head_dim
from quantserve.models.blocks.experts.spec import ExpertsSpec
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.rope import read_rope
from quantserve_kernels.routing import Scoring

NAMES = ("MiniMaxM2ForCausalLM",)
MODEL_TYPES = ("minimax_m2",)


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    config = config.with_defaults(head_dim=128, max_position_embeddings=196608, num_experts_per_tok=8, rope_theta=5e6)
    config.choice("scoring_func", ("sigmoid",), "unsupported_architecture")
    head_dim = read_head_dim(config)
    if config.has("rotary_dim"):
        config = config.if_absent(partial_rotary_factor=config.size("rotary_dim", most=head_dim) / head_dim)
    decoder = Decoder(config=config, inventory=inventory)
    rope = read_rope(config, head_dim, partial=True)
    layers = []
    for index in range(decoder.depth):
        module = decoder.layer_module(index)
        attention = read_attention(decoder, f"{module}.self_attn", rope=rope, qk_norm=True, norms_span_heads=True)
        experts = _read_experts(decoder, experts_module(inventory, module))
        layers.append(decoder.layer(index, module, attention, experts))
    return decoder.model(layers)


def _read_experts(decoder: Decoder, module: str) -> ExpertsSpec:
    experts = read_mixtral_experts(decoder, module, Scoring.SIGMOID)
    return replace(experts, choice_bias=decoder.inventory.vector(f"{module}.e_score_correction_bias", experts.count))
