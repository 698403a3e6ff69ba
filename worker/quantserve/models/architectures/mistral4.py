"""Mistral 4: DeepSeek-V3 with a softmax router, and with queries that grow as Ministral 3's do."""

import json
from dataclasses import replace

from quantserve.errors import Problem
from quantserve.models.architectures.deepseek_v3 import describe_latent
from quantserve.models.architectures.ministral3 import with_mistral_yarn
from quantserve.models.blocks.attention.read import LARGEST_HEAD
from quantserve.models.blocks.latent_attention.read import read_rope_dim
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.rope import read_query_scale, read_rope, read_score_sharpening, rope_settings
from quantserve_kernels.routing import Scoring

NAMES = ("Mistral4ForCausalLM",)
MODEL_TYPES = ("mistral4",)

_ROPE = {"rope_theta": 1e4, "factor": 128, "original_max_position_embeddings": 8192}
_UNSCALED = {"mscale_all_dim": 0, "attention_factor": 1}


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    return describe_mistral4(Decoder(config=config, inventory=inventory))


def describe_mistral4(decoder: Decoder) -> ModelSpec:
    config = with_mistral_yarn(decoder.config, _ROPE).if_absent(q_lora_rank=1024)
    config = config.with_defaults(
        max_position_embeddings=1048576, kv_lora_rank=256, qk_nope_head_dim=64, num_experts_per_tok=4
    )
    config = _with_mistrals_scale(config, decoder.inventory)
    rope_dim = read_rope_dim(config)
    head_dim = config.size("qk_nope_head_dim", most=LARGEST_HEAD) + rope_dim
    rope = read_rope(config.with_values(partial_rotary_factor=rope_dim / head_dim), head_dim, partial=True)
    rope_settings(config).require(
        2 * len(rope.frequencies) == rope_dim, "partial_rotary_factor", "qk_rope_head_dim's share"
    )
    rope = replace(rope, query_scale=read_query_scale(config))
    return describe_latent(replace(decoder, config=config), rope, Scoring.SOFTMAX)


def _with_mistrals_scale(config: Config, inventory: Inventory) -> Config:
    """Mistral writes mscale_all_dim to turn YaRN's scale off, but transformers reads it as DeepSeek's, which is on.

    Mistral's params.json, which lies beside its config.json, says which is meant.
    """
    sharpening = read_score_sharpening(config)
    if sharpening == 1:
        return config
    checkpoint = inventory.checkpoint
    values = None if checkpoint.gguf_keys else checkpoint.files.read_json("params.json")  # it may be another model's
    params = Config(values or {}, "params.json", problems=config.problems)
    if not params.has("yarn"):
        overrides = json.dumps({"rope_parameters": _UNSCALED})
        message = (
            f"mscale_all_dim multiplies attention scores by {sharpening:.2f}, as in transformers. Mistral runs "
            "Mistral Small 4 without that, and says so in a params.json that this checkpoint lacks. "
            f"Unless it was trained with that factor, pass --hf-overrides '{overrides}'."
        )
        inventory.warnings.append(Problem("uncertain_attention_scale", message))
    if params.section("yarn").flag("apply_scale", True):
        return config
    return config.without("rope_scaling").with_values(rope_parameters={**rope_settings(config).values, **_UNSCALED})
