"""gpt-oss: attention with sinks, every other layer in a window, and experts with a clamped gate and biases."""

from dataclasses import replace

from quantserve.models.blocks.attention.read import read_alternating_windows, read_attention, read_head_dim, read_window
from quantserve.models.blocks.experts.read import read_expert_count, read_experts, read_routing
from quantserve.models.blocks.experts.spec import ExpertsSpec
from quantserve.models.blocks.experts.stored import Storage
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.rope import read_rope
from quantserve_kernels.activations import ClampedSwiglu
from quantserve_kernels.routing import Scoring

NAMES = ("GptOssForCausalLM",)
MODEL_TYPES = ("gpt_oss",)

_ROPE = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}
_STORAGE = Storage(alternating=True, may_be_transposed=True, bias=True)


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    config = config.if_absent(sliding_window=128).with_defaults(
        head_dim=64,
        max_position_embeddings=131072,
        num_experts_per_tok=4,
        rms_norm_eps=1e-5,
        rope_theta=150000,
        rope_parameters=_ROPE,
    )
    decoder = Decoder(config=config.without("hidden_act"), inventory=inventory)  # it says silu, and counts for nothing
    rope = read_rope(config, read_head_dim(config))
    bias = config.flag("attention_bias", True)
    layers = []
    for index, window in enumerate(read_alternating_windows(decoder, read_window(config), 2)):
        module = decoder.layer_module(index)
        attention = read_attention(
            decoder, f"{module}.self_attn", rope=rope, window=window, qkv_bias=bias, out_bias=bias
        )
        attention = replace(attention, sinks=inventory.vector(f"{module}.self_attn.sinks", attention.heads))
        layers.append(decoder.layer(index, module, attention, _read_experts(decoder, f"{module}.mlp")))
    return decoder.model(layers)


def _read_experts(decoder: Decoder, module: str) -> ExpertsSpec:
    config = decoder.config
    count = read_expert_count(config, "num_experts", "num_local_experts")
    experts = read_experts(
        decoder,
        module,
        count=count,
        width=config.size("intermediate_size"),
        routing=read_routing(config, count, Scoring.SOFTMAX, normalize=True),
        router=f"{module}.router",
        storage=_STORAGE,
    )
    gate = ClampedSwiglu(alpha=config.number("swiglu_alpha", 1.702), limit=config.number("swiglu_limit", 7))
    return replace(experts, activation=gate)
