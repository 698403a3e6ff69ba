"""Gemma 4: Gemma 3 with larger heads in its full layers, and a scale on each layer's output.

The 26B has experts beside each MLP. E2B and E4B have per-layer embeddings, and their last layers share a cache.
"""

from dataclasses import replace

from quantserve.models.architectures.gemma3 import (
    ROPE_KEYS,
    SHARED_DEFAULTS,
    check_rope_by_layer_type,
    gemma_model,
    gemma_sublayers,
    read_layer_rope,
)
from quantserve.models.blocks.attention.read import read_alternating_windows, read_attention, read_head_dim
from quantserve.models.blocks.attention.spec import AttentionSpec
from quantserve.models.blocks.embedding_gate.spec import EmbeddingGateSpec
from quantserve.models.blocks.experts.read import read_expert_count, read_experts, read_routing
from quantserve.models.blocks.experts.spec import ExpertsSpec
from quantserve.models.blocks.mlp.spec import MlpSpec, read_mlp
from quantserve.models.blocks.shared_attention.spec import read_shared_attention
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.layer import BlockSpec, BranchSpec, LayerSpec, SublayerSpec
from quantserve.models.describe.layer_embeddings import LayerEmbeddingsSpec
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.tensors import Norm
from quantserve.models.describe.wrapper import skip_modules, tower_is_wanted, wrapped_decoder
from quantserve.models.vision.gemma4.read import PROJECTOR, TOWER, read_gemma4_tower
from quantserve.models.vision.gemma4_unified.spec import EMBEDDER, read_unified_embedder
from quantserve_kernels.routing import Scoring

NAMES = (
    "Gemma4ForConditionalGeneration",
    "Gemma4ForCausalLM",
    "Gemma4UnifiedForConditionalGeneration",
    "Gemma4UnifiedForCausalLM",
)
MODEL_TYPES = ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text")
READS_PER_LAYER_CONFIG = True

_DEFAULTS = SHARED_DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
_PER_LAYER_KEYS = {"head_dim", "num_key_value_heads"}
_PERIOD = 6


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    decoder = wrapped_decoder(config, inventory)
    text = decoder.config
    is_unified = "unified" in str(config.values.get("model_type"))
    if is_unified:
        text = text.with_defaults(sliding_window=1024, max_position_embeddings=262144)
        text = text.if_absent(use_bidirectional_attention="vision")
        text = text.with_values(hidden_size_per_layer_input=0, enable_moe_block=False)
    text = text.with_defaults(**_DEFAULTS).with_values(is_unified=is_unified)
    model = _language_model(replace(decoder, config=text))
    skip_modules(inventory, "audio_tower", "embed_audio")
    modules = (PROJECTOR, EMBEDDER) if is_unified else (TOWER, PROJECTOR)
    if not tower_is_wanted(config, inventory, *modules):
        return model
    if is_unified:
        window = text.size("sliding_window")
        return replace(model, vision=read_unified_embedder(config, inventory, model.hidden_size, window))
    return replace(model, vision=read_gemma4_tower(config, inventory, model.hidden_size))


def _language_model(decoder: Decoder) -> ModelSpec:
    config = decoder.config
    check_rope_by_layer_type(config)
    if config.has("rope_scaling"):
        config.refuse("rope_scaling", "each kind of layer has its own. Put it in rope_parameters", "unsupported_rope")
    decoder = replace(decoder, config=config.without(*ROPE_KEYS), activation_key="hidden_activation")
    windows = read_alternating_windows(decoder, config.size("sliding_window"), _PERIOD)
    windows[-1:] = [None]  # whatever layer_types says
    first_shared = decoder.depth - config.size("num_kv_shared_layers", 0, least=0)
    if set(windows[: max(first_shared, 0)]) != set(windows):
        config.require(False, "num_kv_shared_layers", "few enough to leave each kind of layer a cache")
        first_shared = len(windows)

    layers = []
    lenders: dict[int | None, AttentionSpec] = {}
    for index, window in enumerate(windows):
        module = decoder.layer_module(index)
        width = config.size("intermediate_size")
        attention: BlockSpec
        if index < first_shared:
            lenders[window] = _read_attention(decoder, _layer_config(config, index, window), module, window)
            attention = lenders[window]
        else:
            attention = read_shared_attention(decoder, f"{module}.self_attn", lenders[window])
            width *= 2 if config.flag("use_double_wide_mlp") else 1
        layers.append(_layer(decoder, index, attention, read_mlp(decoder, f"{module}.mlp", width=width)))

    model = gemma_model(decoder, layers)
    if not _embedding_width(config):
        return model
    embeddings = _read_layer_embeddings(decoder)
    return replace(model, layer_embeddings=embeddings, carried_width=len(embeddings.table.columns))


def _layer_config(config: Config, index: int, window: int | None) -> Config:
    """Published configs give the full layers' heads in two keys, and transformers saves them layer by layer."""
    if "per_layer_config" in config.values:
        by_layer = config.section("per_layer_config")
        keys = {int(key): key for key in by_layer.values if key.isdecimal()}  # they may be padded with zeros
        key = keys.get(index, str(index))
        own = by_layer.section(key).values
        if own.keys() - _PER_LAYER_KEYS:
            by_layer.refuse(
                key, "layers may differ only in their heads. Choose another model", "unsupported_architecture"
            )
        return config.with_values(**own)
    if window:
        return config
    config = config.with_values(head_dim=config.values.get("global_head_dim", 512))
    if config.flag("attention_k_eq_v") and config.has("num_global_key_value_heads"):
        return config.with_values(num_key_value_heads=config.size("num_global_key_value_heads"))
    return config


def _read_attention(decoder: Decoder, config: Config, module: str, window: int | None) -> AttentionSpec:
    """`config` is the layer's own."""
    kind = "sliding_attention" if window else "full_attention"
    rope = config.section("rope_parameters").section(kind)
    rope.require(rope.has("rope_theta"), "rope_theta", "given")
    two_way = config.has("use_bidirectional_attention")
    config.choice("use_bidirectional_attention", ("vision",), "unsupported_architecture")
    bias = config.flag("attention_bias")
    attention = read_attention(
        replace(decoder, config=config),
        f"{module}.self_attn",
        rope=read_layer_rope(config, dict(rope.values), read_head_dim(config)),
        window=window,
        scale=1.0,
        qkv_bias=bias,
        out_bias=bias,
        qk_norm=True,
        v_name="k_proj" if config.flag("attention_k_eq_v") and not window else "v_proj",
    )
    if window is None and not config.flag("is_unified"):
        two_way = False  # with a tower, only the windowed layers look ahead
    return replace(attention, v_norm_eps=decoder.eps, sees_whole_images=two_way)


def _layer(decoder: Decoder, index: int, attention: BlockSpec, mlp: MlpSpec) -> LayerSpec:
    module = decoder.layer_module(index)
    sublayers = list(gemma_sublayers(decoder, module, attention, mlp))
    if decoder.config.flag("enable_moe_block"):
        branch = BranchSpec(
            block=_read_experts(decoder, module),
            norm_after=decoder.norm(f"{module}.post_feedforward_layernorm_2"),
            norm_of_sum=decoder.norm(f"{module}.post_feedforward_layernorm"),
        )
        norm_after = decoder.norm(f"{module}.post_feedforward_layernorm_1")
        sublayers[1] = replace(sublayers[1], norm_after=norm_after, branch=branch)
    if width := _embedding_width(decoder.config):
        gate = EmbeddingGateSpec(
            gate=decoder.inventory.matrix(f"{module}.per_layer_input_gate", width, decoder.hidden_size),
            down=decoder.inventory.matrix(f"{module}.per_layer_projection", decoder.hidden_size, width),
            activation=decoder.activation,
            first_column=index * width,
        )
        norm_after = decoder.norm(f"{module}.post_per_layer_input_norm")
        sublayers.append(SublayerSpec(norm_before=None, block=gate, norm_after=norm_after))
    output_scale = decoder.inventory.vector(f"{module}.layer_scalar", 1)
    return LayerSpec(index=index, sublayers=tuple(sublayers), output_scale=output_scale)


def _read_experts(decoder: Decoder, module: str) -> ExpertsSpec:
    config, inventory, hidden = decoder.config, decoder.inventory, decoder.hidden_size
    count = read_expert_count(config, "num_experts")
    experts = read_experts(
        decoder,
        module,
        count=count,
        width=config.size("moe_intermediate_size"),
        routing=read_routing(config, count, Scoring.SOFTMAX, normalize=True, key="top_k_experts"),
        router=f"{module}.router.proj",
    )
    return replace(
        experts,
        router_norm=Norm(
            weight=inventory.vector(f"{module}.router.scale", hidden), eps=decoder.eps, factor=hidden**-0.5
        ),
        expert_scales=inventory.vector(f"{module}.router.per_expert_scale", count),
        input_norm=decoder.norm(f"{module}.pre_feedforward_layernorm_2"),
    )


def _embedding_width(config: Config) -> int:
    return config.size("hidden_size_per_layer_input", least=0)


def _read_layer_embeddings(decoder: Decoder) -> LayerEmbeddingsSpec:
    config, inventory, prefix = decoder.config, decoder.inventory, decoder.prefix
    width, rows = _embedding_width(config), config.size("vocab_size_per_layer_input", 262144)
    config.require(rows >= config.size("vocab_size"), "vocab_size_per_layer_input", "at least vocab_size")
    return LayerEmbeddingsSpec(
        table=inventory.table(f"{prefix}.embed_tokens_per_layer", rows, decoder.depth * width),
        projection=inventory.matrix(f"{prefix}.per_layer_model_projection", decoder.depth * width, decoder.hidden_size),
        norm=decoder.norm(f"{prefix}.per_layer_projection_norm", width),
        image_token=config.size("pad_token_id", 0, least=0),
    )
