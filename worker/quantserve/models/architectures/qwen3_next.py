"""Qwen3-Next: Qwen3.5-MoE without a vision tower, whose DeltaNet stores its projections head by head."""

from quantserve.models.architectures.qwen3_5 import Hybrid, as_hybrid
from quantserve.models.architectures.qwen3_5_moe import read_qwen_experts
from quantserve.models.architectures.qwen3_moe import is_dense
from quantserve.models.blocks.attention.read import read_head_dim
from quantserve.models.blocks.mlp.spec import read_mlp
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.layer import BlockSpec
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.rope import read_rope

NAMES = ("Qwen3NextForCausalLM",)
MODEL_TYPES = ("qwen3_next",)


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    decoder = as_hybrid(Decoder(config=config.with_defaults(num_experts_per_tok=10), inventory=inventory))
    rope = read_rope(decoder.config, read_head_dim(decoder.config), partial=True)
    return Hybrid(decoder=decoder, rope=rope, read_feed_forward=_read_feed_forward, interleaved=True).model()


def _read_feed_forward(decoder: Decoder, number: int, module: str) -> BlockSpec:
    if is_dense(decoder.config, number):
        return read_mlp(decoder, module)
    return read_qwen_experts(decoder, module, normalize=decoder.config.flag("norm_topk_prob", True))
