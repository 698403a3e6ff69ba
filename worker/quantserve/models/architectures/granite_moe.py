"""GraniteMoE: Granite with a mixture of experts in place of each MLP."""

from quantserve.models.architectures.granite import describe_granite
from quantserve.models.blocks.experts.read import read_expert_count, read_experts, read_routing
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.layer import BlockSpec
from quantserve.models.describe.model import ModelSpec
from quantserve_kernels.routing import Scoring

NAMES = ("GraniteMoeForCausalLM",)
MODEL_TYPES = ("granitemoe",)


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    return describe_granite(config.with_defaults(num_experts_per_tok=2), inventory, _read_experts)


def _read_experts(decoder: Decoder, layer: str) -> BlockSpec:
    config, module = decoder.config, f"{layer}.block_sparse_moe"
    count = read_expert_count(config, "num_local_experts")
    return read_experts(
        decoder,
        module,
        count=count,
        width=config.size("intermediate_size"),
        routing=read_routing(config, count, Scoring.SOFTMAX, normalize=True),
        router=decoder.inventory.first_held(f"{module}.router.layer", f"{module}.router"),
    )
