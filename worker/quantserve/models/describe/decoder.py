"""What decoders have in common, whatever their blocks: norms, the embedding and the head."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from quantserve.models.describe.activation import read_activation
from quantserve.models.describe.config import Config
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.layer import BlockSpec, LayerSpec, SublayerSpec
from quantserve.models.describe.model import MMPROJ, ModelSpec
from quantserve.models.describe.rope import read_max_positions
from quantserve.models.describe.tensors import Matrix, Norm
from quantserve_kernels.activations import Activation

MOST_LAYERS = 1024


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """Reads a language model's parts from its config and tensors, by the names that Llama gave them."""

    config: Config
    inventory: Inventory
    prefix: str = "model"
    layers_name: str = "layers"  # these three are under the prefix
    embedding_name: str = "embed_tokens"
    norm_name: str = "norm"
    head_module: str = "lm_head"
    activation_key: str = "hidden_act"
    eps_key: str = "rms_norm_eps"
    norm_offset: float = 0.0
    residual_scale: float = 1.0

    @property
    def hidden_size(self) -> int:
        return self.config.size("hidden_size")

    @property
    def depth(self) -> int:
        return self.config.size("num_hidden_layers", most=MOST_LAYERS)

    @property
    def eps(self) -> float:
        return self.config.number(self.eps_key, 1e-6, most=1)

    @property
    def activation(self) -> Activation:
        return read_activation(self.config, self.activation_key)

    def layer_module(self, index: int) -> str:
        return f"{self.prefix}.{self.layers_name}.{index}"

    def layer_types(self, supported: tuple[str, ...], default: list[str]) -> list[str]:
        kinds = self.config.items("layer_types", str, default)[:MOST_LAYERS]
        self.config.require(len(kinds) == self.depth, "layer_types", "as long as num_hidden_layers says")
        if unknown := sorted(set(kinds) - set(supported)):
            why = f"this architecture has no {', '.join(unknown)} layers. Choose another model"
            self.config.refuse("layer_types", why, "unsupported_architecture")
        return kinds

    def norm(self, module: str, width: int | None = None) -> Norm:
        weight = self.inventory.vector(f"{module}.weight", width or self.hidden_size)
        return Norm(weight=weight, eps=self.eps, offset=self.norm_offset)

    def sublayer(self, norm_before: str, block: BlockSpec, norm_after: str | None = None) -> SublayerSpec:
        return SublayerSpec(
            norm_before=self.norm(norm_before),
            block=block,
            norm_after=self.norm(norm_after) if norm_after else None,
            residual_scale=self.residual_scale,
        )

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
            norm=self.norm(f"{self.prefix}.{self.norm_name}"),
            head=head,
            unserved_tower=MMPROJ if self.inventory.checkpoint.gguf_keys else None,
        )

    def _embedding_and_head(self, vocab_size: int) -> tuple[Matrix, Matrix | None]:
        """A stored head is used even if the config ties it: it may have been quantized or trained apart."""
        inventory, module = self.inventory, f"{self.prefix}.{self.embedding_name}"
        shape = vocab_size, self.hidden_size
        if inventory.wanted_head != "language":
            inventory.skip(self.head_module)
            return inventory.table(module, *shape), None
        tied = self.config.flag("tie_word_embeddings")
        if tied and (not inventory.holds(self.head_module) or inventory.skip_copied_scales(self.head_module, module)):
            embedding = inventory.table(module, *shape)
            return embedding, embedding
        if tied and not inventory.holds(module):
            head = inventory.matrix(self.head_module, *shape, quantize=False)
            return replace(head, bias=None), head
        return inventory.table(module, *shape), inventory.matrix(self.head_module, *shape, quantize=False)
