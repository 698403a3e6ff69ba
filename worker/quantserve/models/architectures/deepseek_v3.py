"""DeepSeek-V3, R1 and Kimi K2: latent attention, a few dense layers, then experts, and an MTP head."""

from dataclasses import replace

from quantserve.models.blocks.experts.read import read_deepseek_experts
from quantserve.models.blocks.latent_attention.read import read_latent_attention, read_rope_dim
from quantserve.models.blocks.mlp.spec import read_mlp
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.layer import LayerSpec
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.numbered_mtp import read_numbered_mtp
from quantserve.models.describe.rope import RopeSpec, read_rope
from quantserve_kernels.routing import Scoring

NAMES = ("DeepseekV3ForCausalLM",)
MODEL_TYPES = ("deepseek_v3", "kimi_k2")


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    return describe_deepseek(Decoder(config=config, inventory=inventory))


def describe_deepseek(decoder: Decoder) -> ModelSpec:
    config = decoder.config.if_absent(q_lora_rank=1536).with_defaults(
        max_position_embeddings=4096,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        first_k_dense_replace=3,
        num_experts_per_tok=8,
        n_group=8,
        topk_group=4,
        routed_scaling_factor=2.5,
    )
    # transformers ignores these three, but the code that is published with the checkpoints does not.
    config.choice("scoring_func", ("sigmoid",), "unsupported_architecture")
    config.choice("topk_method", ("noaux_tc",), "unsupported_architecture")
    config.require(config.size("moe_layer_freq", 1) == 1, "moe_layer_freq", "1")
    return describe_latent(replace(decoder, config=config), read_rope(config, read_rope_dim(config)), Scoring.SIGMOID)


def describe_latent(decoder: Decoder, rope: RopeSpec, scoring: Scoring) -> ModelSpec:
    dense_layers = decoder.config.size("first_k_dense_replace", 0, least=0)

    def read_layer(index: int) -> LayerSpec:
        module = decoder.layer_module(index)
        attention = read_latent_attention(decoder, f"{module}.self_attn", rope)
        if index < min(dense_layers, decoder.depth):
            return decoder.layer(index, module, attention, read_mlp(decoder, f"{module}.mlp"))
        return decoder.layer(index, module, attention, read_deepseek_experts(decoder, f"{module}.mlp", scoring))

    layers = [read_layer(index) for index in range(decoder.depth)]
    return replace(decoder.model(layers), mtp=read_numbered_mtp(decoder, read_layer))
