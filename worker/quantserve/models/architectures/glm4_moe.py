"""GLM-4.5 to 4.7: a few dense layers, then experts with a sigmoid router and a shared expert, and an MTP head."""

from dataclasses import replace

from quantserve.models.blocks.attention.spec import read_attention, read_head_dim
from quantserve.models.blocks.experts.read import read_expert_count, read_experts, read_grouped_routing
from quantserve.models.blocks.experts.spec import ExpertsSpec
from quantserve.models.blocks.mlp.spec import read_mlp
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.layer import LayerSpec
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.mtp import MtpSpec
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
    return replace(decoder.model(layers), mtp=_mtp(decoder, rope))


def _layer(decoder: Decoder, index: int, rope: RopeSpec, *, dense: bool) -> LayerSpec:
    config, module = decoder.config, decoder.layer_module(index)
    attention = read_attention(
        decoder,
        f"{module}.self_attn",
        rope=rope,
        qkv_bias=config.flag("attention_bias"),
        qk_norm=config.flag("use_qk_norm"),
    )
    read_feed_forward = read_mlp if dense else _read_experts
    return decoder.layer(index, module, attention, read_feed_forward(decoder, f"{module}.mlp"))


def _read_experts(decoder: Decoder, module: str) -> ExpertsSpec:
    config = decoder.config
    count = read_expert_count(config, "num_local_experts", "n_routed_experts")
    width = config.size("moe_intermediate_size")
    return replace(
        read_experts(decoder, module, count=count, width=width, routing=read_grouped_routing(config, count)),
        choice_bias=decoder.inventory.vector(f"{module}.gate.e_score_correction_bias", count),
        shared=read_mlp(decoder, f"{module}.shared_experts", width=width * config.size("n_shared_experts", 1)),
    )


def _mtp(decoder: Decoder, rope: RopeSpec) -> MtpSpec | None:
    """The head is numbered as one more layer. Its `eh_proj` tells it from a layer that the config has left out."""
    inventory, hidden = decoder.inventory, decoder.hidden_size
    module = decoder.layer_module(decoder.depth)
    if not inventory.holds(f"{module}.eh_proj"):
        return None
    if not inventory.wants_mtp:
        inventory.skip(module)
        return None
    for copy in ("embed_tokens", "shared_head.head"):  # of the model's own, which the head shares
        inventory.skip(f"{module}.{copy}")
    return MtpSpec(
        embedding_norm=decoder.norm(f"{module}.enorm"),
        hidden_norm=decoder.norm(f"{module}.hnorm"),
        join=inventory.matrix(f"{module}.eh_proj", hidden, 2 * hidden),
        layer=_layer(decoder, decoder.depth, rope, dense=False),
        norm=decoder.norm(f"{module}.shared_head.norm"),
    )
