"""GLM-4.5 to 4.7: a few dense layers, then experts with a sigmoid router and a shared expert, and an MTP head."""

from dataclasses import replace

from quantserve.models.blocks.attention.read import read_attention, read_head_dim
from quantserve.models.blocks.experts.read import read_deepseek_experts
from quantserve.models.blocks.mlp.spec import read_mlp
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.layer import LayerSpec
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.numbered_mtp import read_numbered_mtp
from quantserve.models.describe.rope import RopeSpec, read_rope

NAMES = ("Glm4MoeForCausalLM",)
MODEL_TYPES = ("glm4_moe",)


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    config = config.with_defaults(max_position_embeddings=131072, num_experts_per_tok=8, rms_norm_eps=1e-5)
    config = config.if_absent(partial_rotary_factor=0.5)
    decoder = Decoder(config=config, inventory=inventory)
    rope = read_rope(config, read_head_dim(config), partial=True)
    dense_layers = config.size("first_k_dense_replace", 1, least=0)
    layers = [_layer(decoder, index, rope, dense=index < dense_layers) for index in range(decoder.depth)]
    mtp = read_numbered_mtp(decoder, lambda index: _layer(decoder, index, rope, dense=False))
    return replace(decoder.model(layers), mtp=mtp)


def _layer(decoder: Decoder, index: int, rope: RopeSpec, *, dense: bool) -> LayerSpec:
    config, module = decoder.config, decoder.layer_module(index)
    attention = read_attention(
        decoder,
        f"{module}.self_attn",
        rope=rope,
        qkv_bias=config.flag("attention_bias"),
        qk_norm=config.flag("use_qk_norm"),
    )
    read_feed_forward = read_mlp if dense else read_deepseek_experts
    return decoder.layer(index, module, attention, read_feed_forward(decoder, f"{module}.mlp"))
