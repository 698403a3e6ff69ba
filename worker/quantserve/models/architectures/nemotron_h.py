"""Nemotron-H and Nemotron 3: each layer is one block of Mamba-2, attention without RoPE, an MLP or experts."""

from collections.abc import Callable
from dataclasses import replace

from quantserve.models.blocks.attention.read import read_attention
from quantserve.models.blocks.experts.read import (
    read_choice_bias,
    read_expert_count,
    read_experts,
    read_grouped_routing,
)
from quantserve.models.blocks.experts.spec import ExpertsSpec
from quantserve.models.blocks.experts.stored import Storage
from quantserve.models.blocks.mamba.read import read_mamba
from quantserve.models.blocks.mlp.spec import MlpSpec, read_mlp
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import MOST_LAYERS, Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.layer import BlockSpec, LayerSpec
from quantserve.models.describe.model import ModelSpec

NAMES = ("NemotronHForCausalLM",)
MODEL_TYPES = ("nemotron_h",)

# Keys of the first releases, which override today's.
_OLDER_KEYS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}

ReadBlock = Callable[[Decoder, str], BlockSpec]


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    config = config.with_values(
        **{key: config.values[older] for older, key in _OLDER_KEYS.items() if config.has(older)}
    )
    config = config.if_absent(num_key_value_heads=8).with_defaults(
        head_dim=128,
        layer_norm_epsilon=1e-5,
        max_position_embeddings=4096,
        mlp_hidden_act="relu2",
        num_experts_per_tok=2,
    )
    decoder = Decoder(
        config=config.without("rope_parameters", "rope_scaling"),
        inventory=inventory,
        prefix=inventory.first_held("backbone", "model"),
        embedding_name="embeddings",
        norm_name="norm_f",
        activation_key="mlp_hidden_act",
        eps_key="layer_norm_epsilon",
    )
    inventory.skip("mtp")
    layers = []
    for index, read_block in enumerate(_block_readers(config)):
        module = decoder.layer_module(index)
        sublayer = decoder.sublayer(f"{module}.norm", read_block(decoder, f"{module}.mixer"))
        layers.append(LayerSpec(index=index, sublayers=(sublayer,)))
    return decoder.model(layers)


def _block_readers(config: Config) -> list[ReadBlock]:
    """From a list of names, or from the pattern that older configs have, with a character for each layer."""
    readers: dict[str, ReadBlock] = {
        **dict.fromkeys(["M", "linear_attention", "mamba"], read_mamba),
        **dict.fromkeys(["*", "full_attention", "attention"], _read_attention),
        **dict.fromkeys(["-", "mlp"], _read_mlp),
        **dict.fromkeys(["E", "moe"], _read_experts),
    }
    key = next(filter(config.has, ("layer_types", "layers_block_type")), "hybrid_override_pattern")
    kinds = config.values.get(key)
    if not isinstance(kinds, str):
        kinds = config.items(key, str)
    config.require(0 < len(kinds) <= MOST_LAYERS, key, f"1 to {MOST_LAYERS} layers long")
    if unknown := sorted(set(kinds) - readers.keys()):
        why = f"this architecture has no {', '.join(unknown):.80} layers. Choose another model"
        config.refuse(key, why, "unsupported_architecture")
    return [] if config.problems else [readers[kind] for kind in kinds]


def _read_attention(decoder: Decoder, module: str) -> BlockSpec:
    return read_attention(decoder, module, rope=None)


def _read_mlp(decoder: Decoder, module: str, width: int | None = None) -> MlpSpec:
    return read_mlp(decoder, module, bias=decoder.config.flag("mlp_bias"), width=width, gated=False)


def _read_experts(decoder: Decoder, module: str) -> ExpertsSpec:
    config, inventory, hidden = decoder.config, decoder.inventory, decoder.hidden_size
    count = read_expert_count(config, "num_local_experts", "n_routed_experts")
    latent = config.size("moe_latent_size") if config.has("moe_latent_size") else None
    experts = read_experts(
        decoder,
        module,
        count=count,
        width=config.size("moe_intermediate_size"),
        routing=read_grouped_routing(config, count),
        storage=Storage(gated=False),
        input_width=latent,
    )
    shared = _read_mlp(decoder, f"{module}.shared_experts", config.size("moe_shared_expert_intermediate_size"))
    experts = replace(experts, choice_bias=read_choice_bias(decoder, module, count), shared=shared)
    if latent is None:
        return experts
    return replace(
        experts,
        to_latent=inventory.matrix(f"{module}.fc1_latent_proj", latent, hidden, bias=config.flag("mlp_bias")),
        from_latent=inventory.matrix(f"{module}.fc2_latent_proj", hidden, latent, bias=config.flag("mlp_bias")),
    )
