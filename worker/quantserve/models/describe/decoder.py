"""What decoders have in common, whatever their blocks: norms, the embedding and the head."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from quantserve.models.describe.config import Config
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.layer import BlockSpec, LayerSpec, SublayerSpec
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.rope import read_max_positions
from quantserve.models.describe.tensors import Matrix, Norm

_MOST_LAYERS = 1024


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """Reads a language model's parts from its config and tensors, by the names that Llama gave them."""

    config: Config
    inventory: Inventory
    prefix: str = "model"
    norm_offset: float = 0.0
    residual_scale: float = 1.0

    @property
    def hidden_size(self) -> int:
        return self.config.size("hidden_size")

    @property
    def depth(self) -> int:
        return self.config.size("num_hidden_layers", most=_MOST_LAYERS)

    def layer_module(self, index: int) -> str:
        return f"{self.prefix}.layers.{index}"

    def layer_types(self, supported: tuple[str, ...], default: list[str]) -> list[str]:
        kinds = self.config.items("layer_types", str, default)[:_MOST_LAYERS]
        self.config.require(len(kinds) == self.depth, "layer_types", "as long as num_hidden_layers says")
        if unknown := sorted(set(kinds) - set(supported)):
            why = f"this architecture has no {', '.join(unknown)} layers. Choose another model"
            self.config.refuse("layer_types", why, "unsupported_architecture")
        return kinds

    def norm(self, module: str, width: int | None = None) -> Norm:
        return Norm(
            weight=self.inventory.vector(f"{module}.weight", width or self.hidden_size),
            eps=self.config.number("rms_norm_eps", 1e-6, most=1),
            offset=self.norm_offset,
        )

    def sublayer(self, norm_module: str, block: BlockSpec) -> SublayerSpec:
        return SublayerSpec(norm_before=self.norm(norm_module), block=block, residual_scale=self.residual_scale)

    def layer(self, index: int, module: str, mixer: BlockSpec, feed_forward: BlockSpec) -> LayerSpec:
        """The usual layer: a block that mixes tokens and then one that takes each alone, with a norm before each."""
        sublayers = (
            self.sublayer(f"{module}.input_layernorm", mixer),
            self.sublayer(f"{module}.post_attention_layernorm", feed_forward),
        )
        return LayerSpec(index=index, sublayers=sublayers)

    def model(self, layers: Sequence[LayerSpec]) -> ModelSpec:
        vocab_size = self.config.size("vocab_size")
        embedding, head = self._embedding_and_head(vocab_size)
        return ModelSpec(
            hidden_size=self.hidden_size,
            vocab_size=vocab_size,
            max_positions=read_max_positions(self.config),
            embedding=embedding,
            layers=tuple(layers),
            norm=self.norm(f"{self.prefix}.norm"),
            head=head,
        )

    def _embedding_and_head(self, vocab_size: int) -> tuple[Matrix, Matrix]:
        """A stored head is used even if the config ties it: it may have been quantized or trained apart."""
        inventory, module = self.inventory, f"{self.prefix}.embed_tokens"
        shape = vocab_size, self.hidden_size
        tied = self.config.flag("tie_word_embeddings")
        if tied and not inventory.holds("lm_head"):
            embedding = inventory.table(module, *shape)
            return embedding, embedding
        if tied and not inventory.holds(module):
            head = inventory.matrix("lm_head", *shape, quantize=False)
            return replace(head, bias=None), head
        return inventory.table(module, *shape), inventory.matrix("lm_head", *shape, quantize=False)
