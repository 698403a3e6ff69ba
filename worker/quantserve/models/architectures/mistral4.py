"""Mistral 4: DeepSeek-V3 with a softmax router, and with queries that grow as Ministral 3's do."""

from dataclasses import replace

from quantserve.models.architectures.deepseek_v3 import describe_latent
from quantserve.models.architectures.ministral3 import with_mistral_yarn
from quantserve.models.blocks.latent_attention.read import read_rope_dim
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.rope import read_query_scale, read_rope, rope_settings
from quantserve_kernels.routing import Scoring

NAMES = ("Mistral4ForCausalLM",)
MODEL_TYPES = ("mistral4",)

_ROPE = {"rope_theta": 1e4, "factor": 128, "original_max_position_embeddings": 8192}


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    return describe_mistral4(Decoder(config=config, inventory=inventory))


def describe_mistral4(decoder: Decoder) -> ModelSpec:
    config = with_mistral_yarn(decoder.config, _ROPE).if_absent(q_lora_rank=1024)
    config = config.with_defaults(
        max_position_embeddings=1048576, kv_lora_rank=256, qk_nope_head_dim=64, num_experts_per_tok=4
    )
    rope_dim = read_rope_dim(config)
    head_dim = config.size("qk_nope_head_dim") + rope_dim
    rope = read_rope(config.with_values(partial_rotary_factor=rope_dim / head_dim), head_dim, partial=True)
    rope_settings(config).require(
        2 * len(rope.frequencies) == rope_dim, "partial_rotary_factor", "qk_rope_head_dim's share"
    )
    rope = replace(rope, query_scale=read_query_scale(config))
    return describe_latent(replace(decoder, config=config), rope, Scoring.SOFTMAX)
