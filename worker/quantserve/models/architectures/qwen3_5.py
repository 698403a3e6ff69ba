"""Qwen3.5: Gated DeltaNet with gated attention every few layers, an MTP head and a vision tower."""

from dataclasses import dataclass, replace

from quantserve.models.architectures.qwen3 import ReadFeedForward, read_plain_mlp
from quantserve.models.blocks.attention.read import read_attention, read_head_dim
from quantserve.models.blocks.delta_net.read import read_delta_net
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.layer import BlockSpec, LayerSpec
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.mtp import MtpSpec
from quantserve.models.describe.rope import RopeSpec, read_rope
from quantserve.models.describe.wrapper import tower_is_wanted, wrapped_decoder
from quantserve.models.vision.qwen.positions import with_interleaved_axes
from quantserve.models.vision.qwen.read import TOWER, read_qwen3_tower

NAMES = ("Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM")
MODEL_TYPES = ("qwen3_5", "qwen3_5_text")


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    return describe_qwen3_5(config, inventory, read_plain_mlp)


def describe_qwen3_5(config: Config, inventory: Inventory, read_feed_forward: ReadFeedForward) -> ModelSpec:
    decoder = as_hybrid(wrapped_decoder(config, inventory, tied_by_default=False))
    text = decoder.config
    rope = read_rope(text, read_head_dim(text), partial=True)
    if not tower_is_wanted(config, inventory, TOWER):
        return Hybrid(decoder=decoder, rope=rope, read_feed_forward=read_feed_forward).model()
    rope = with_interleaved_axes(rope, text, [11, 11, 10])
    model = Hybrid(decoder=decoder, rope=rope, read_feed_forward=read_feed_forward).model()
    config = config.with_defaults(image_token_id=248056)
    return replace(model, vision=read_qwen3_tower(config, inventory, model.hidden_size, deepstack=False))


def as_hybrid(decoder: Decoder) -> Decoder:
    text = decoder.config.with_defaults(head_dim=256, max_position_embeddings=32768)
    text = text.if_absent(partial_rotary_factor=0.25)
    text.require(text.flag("attn_output_gate", True), "attn_output_gate", "true")
    return replace(decoder, config=text, norm_offset=1.0)


@dataclass(frozen=True, kw_only=True)
class Hybrid:
    """Reads the language model and its MTP head, which Qwen3.5-MoE and Qwen3-Next share but for their blocks."""

    decoder: Decoder
    rope: RopeSpec
    read_feed_forward: ReadFeedForward
    interleaved: bool = False  # as `read_delta_net` takes it

    def model(self) -> ModelSpec:
        layers = []
        for index, kind in enumerate(self._layer_types()):
            layers.append(self._layer(index, self.decoder.layer_module(index), kind))
        return replace(self.decoder.model(layers), mtp=self._mtp())

    def _layer_types(self) -> list[str]:
        decoder = self.decoder
        interval = decoder.config.size("full_attention_interval", 4)
        usual = ["linear_attention"] * decoder.depth
        for index in range(interval - 1, decoder.depth, interval):
            usual[index] = "full_attention"
        return decoder.layer_types(("linear_attention", "full_attention"), usual)

    def _layer(self, number: int, module: str, kind: str) -> LayerSpec:
        decoder = self.decoder
        mixer: BlockSpec
        if kind == "full_attention":
            bias = decoder.config.flag("attention_bias")
            mixer = read_attention(
                decoder, f"{module}.self_attn", rope=self.rope, qkv_bias=bias, out_bias=bias, qk_norm=True, gated=True
            )
        else:
            mixer = read_delta_net(decoder, f"{module}.linear_attn", interleaved=self.interleaved)
        return decoder.layer(number, module, mixer, self.read_feed_forward(decoder, number, f"{module}.mlp"))

    def _mtp(self) -> MtpSpec | None:
        decoder = self.decoder
        inventory, hidden = decoder.inventory, decoder.hidden_size
        if not (inventory.wants_mtp and inventory.holds("mtp")):
            inventory.skip("mtp")
            return None
        return MtpSpec(
            embedding_norm=decoder.norm("mtp.pre_fc_norm_embedding"),
            hidden_norm=decoder.norm("mtp.pre_fc_norm_hidden"),
            join=inventory.matrix("mtp.fc", hidden, 2 * hidden),
            layer=replace(self._layer(0, "mtp.layers.0", "full_attention"), index=decoder.depth),
            norm=decoder.norm("mtp.norm"),
        )
