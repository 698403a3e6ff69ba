"""Qwen3-VL-MoE: Qwen3-VL with Qwen3-MoE's experts, which are published fused and with their inputs first."""

from quantserve.models.architectures.qwen3_moe import is_dense
from quantserve.models.architectures.qwen3_vl import describe_qwen3_vl
from quantserve.models.blocks.experts.read import read_expert_count, read_experts, read_routing
from quantserve.models.blocks.experts.stored import Storage
from quantserve.models.blocks.mlp.spec import read_mlp
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.layer import BlockSpec
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.wrapper import wrapped_decoder
from quantserve_kernels.routing import Scoring

NAMES = ("Qwen3VLMoeForConditionalGeneration",)
MODEL_TYPES = ("qwen3_vl_moe",)


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    return describe_qwen3_vl(config, wrapped_decoder(config, inventory, tied_by_default=False), _read_feed_forward)


def _read_feed_forward(decoder: Decoder, index: int, module: str) -> BlockSpec:
    config = decoder.config.with_defaults(num_experts_per_tok=4)
    if is_dense(config, index):
        return read_mlp(decoder, module)
    count = read_expert_count(config, "num_local_experts", "num_experts")
    return read_experts(
        decoder,
        module,
        count=count,
        width=config.size("moe_intermediate_size"),
        routing=read_routing(config, count, Scoring.SOFTMAX, normalize=True),  # whatever norm_topk_prob says
        storage=Storage(may_be_transposed=True),
    )
