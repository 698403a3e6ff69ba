"""What encoders have in common, by the names that BERT gave their parts."""

from __future__ import annotations

from dataclasses import dataclass

from quantserve.models.blocks.attention.spec import AttentionSpec
from quantserve.models.blocks.mlp.spec import MlpSpec
from quantserve.models.describe.activation import read_activation
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import MOST_LAYERS
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.layer import BlockSpec, LayerSpec, SublayerSpec
from quantserve.models.describe.learned_positions import LearnedPositionsSpec
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.tensors import LayerNorm
from quantserve.models.pooling.spec import PoolerSpec


@dataclass(frozen=True, kw_only=True)
class Encoder:
    config: Config
    inventory: Inventory
    prefix: str
    padding_id: int | None = None  # see `LearnedPositionsSpec`

    @property
    def hidden_size(self) -> int:
        return self.config.size("hidden_size")

    def model(self, *, dense: str, classifier: str) -> ModelSpec:
        """The two modules are those that make a score of the first token."""
        config, inventory, embeddings = self.config, self.inventory, f"{self.prefix}embeddings"
        config.choice("position_embedding_type", ("absolute",), "unsupported_architecture")
        for key in ("is_decoder", "add_cross_attention"):
            if config.flag(key):
                config.refuse(key, "this family is run only as an encoder. Choose another model")
        vocab_size, positions = config.size("vocab_size"), config.size("max_position_embeddings", 512)
        unused_positions = 0 if self.padding_id is None else self.padding_id + 1
        config.require(positions > unused_positions, "max_position_embeddings", "more than pad_token_id + 1")
        for buffer in ("position_ids", "token_type_ids"):
            inventory.skip_tensor(f"{embeddings}.{buffer}")
        types = config.size("type_vocab_size", 2)
        return ModelSpec(
            hidden_size=self.hidden_size,
            vocab_size=vocab_size,
            max_positions=positions - unused_positions,
            embedding=inventory.table(f"{embeddings}.word_embeddings", vocab_size, self.hidden_size),
            learned_positions=LearnedPositionsSpec(
                positions=inventory.table(f"{embeddings}.position_embeddings", positions, self.hidden_size),
                token_types=inventory.table(f"{embeddings}.token_type_embeddings", types, self.hidden_size),
                norm=self._norm(f"{embeddings}.LayerNorm"),
                padding_id=self.padding_id,
            ),
            layers=tuple(map(self._layer, range(config.size("num_hidden_layers", most=MOST_LAYERS)))),
            norm=None,
            head=None,
            pooler=self._classifier(dense, classifier),
        )

    def _layer(self, index: int) -> LayerSpec:
        module = f"{self.prefix}encoder.layer.{index}"
        sublayers = (
            self._sublayer(self._attention(f"{module}.attention"), f"{module}.attention.output.LayerNorm"),
            self._sublayer(self._mlp(module), f"{module}.output.LayerNorm"),
        )
        return LayerSpec(index=index, sublayers=sublayers)

    def _sublayer(self, block: BlockSpec, norm: str) -> SublayerSpec:
        return SublayerSpec(norm_before=None, block=block, residual_norm=self._norm(norm))

    def _attention(self, module: str) -> AttentionSpec:
        hidden, heads = self.hidden_size, self.config.size("num_attention_heads")
        self.config.require(hidden % heads == 0, "num_attention_heads", "a divisor of hidden_size")
        q, k, v, out = (
            self.inventory.matrix(f"{module}.{name}", hidden, hidden, bias=True)
            for name in ("self.query", "self.key", "self.value", "output.dense")
        )
        return AttentionSpec(
            module=module,
            heads=heads,
            kv_heads=heads,
            head_dim=hidden // heads,
            q=q,
            k=k,
            v=v,
            out=out,
            scale=(hidden / heads) ** -0.5,
            rope=None,
            two_way=True,
        )

    def _mlp(self, module: str) -> MlpSpec:
        width = self.config.size("intermediate_size")
        return MlpSpec(
            up=self.inventory.matrix(f"{module}.intermediate.dense", width, self.hidden_size, bias=True),
            down=self.inventory.matrix(f"{module}.output.dense", self.hidden_size, width, bias=True),
            activation=read_activation(self.config.with_defaults(hidden_act="gelu")),
        )

    def _norm(self, module: str) -> LayerNorm:
        is_tensorflows = "gamma" in self.inventory.checkpoint.under(module)  # the first checkpoints kept its names
        names = ("gamma", "beta") if is_tensorflows else ("weight", "bias")
        weight, bias = (self.inventory.vector(f"{module}.{name}", self.hidden_size) for name in names)
        return LayerNorm(weight=weight, bias=bias, eps=self.config.number("layer_norm_eps", 1e-12, most=1))

    def _classifier(self, dense: str, classifier: str) -> PoolerSpec | None:
        inventory, hidden = self.inventory, self.hidden_size
        inventory.skip(f"{self.prefix}pooler")  # most embedders store one, and none uses it
        if inventory.wanted_head != "classifier":
            inventory.skip("classifier")
            return None
        return PoolerSpec(
            modes=("cls",),
            dense=inventory.matrix(dense, hidden, hidden, bias=True, quantize=False),
            score=inventory.matrix(classifier, 1, hidden, bias=True, quantize=False),
        )
