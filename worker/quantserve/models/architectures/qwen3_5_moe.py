"""Qwen3.5-MoE: Qwen3.5 with a mixture of experts, and a gated shared expert, in place of each MLP."""

from dataclasses import replace

from quantserve.models.architectures.qwen3_5 import describe_qwen3_5
from quantserve.models.blocks.experts.read import read_expert_count, read_experts, read_router, read_routing
from quantserve.models.blocks.experts.spec import ExpertsSpec
from quantserve.models.blocks.mlp.spec import read_mlp
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.model import ModelSpec
from quantserve_kernels.routing import Scoring

NAMES = ("Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM")
MODEL_TYPES = ("qwen3_5_moe", "qwen3_5_moe_text")


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    return describe_qwen3_5(config, inventory, lambda decoder, _, module: read_qwen_experts(decoder, module))


def read_qwen_experts(decoder: Decoder, module: str, *, normalize: bool = True) -> ExpertsSpec:
    config = decoder.config.with_defaults(num_experts_per_tok=8)
    count = read_expert_count(config, "num_experts")
    routing = read_routing(config, count, Scoring.SOFTMAX, normalize=normalize)
    return replace(
        read_experts(decoder, module, count=count, width=config.size("moe_intermediate_size"), routing=routing),
        shared=read_mlp(decoder, f"{module}.shared_expert", width=config.size("shared_expert_intermediate_size")),
        shared_gate=read_router(decoder, f"{module}.shared_expert_gate", 1),
    )
