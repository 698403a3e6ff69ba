"""The Llama-style decoder that every architecture here is a variation of."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from quantserve.models.describe.blocks import AttentionSpec, DeltaNetSpec, LayerSpec, MlpSpec
from quantserve.models.describe.config import Config
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.rope import describe_rope
from quantserve.models.describe.tensors import Matrix, Norm

_MOST_LAYERS = 1024
_LARGEST_HEAD = 4096


@dataclass(frozen=True)
class Decoder:
    config: Config
    inventory: Inventory
    prefix: str = "model"
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    gated_attention: bool = False
    partial_rope: bool = False
    norm_offset: float = 0.0

    @property
    def hidden_size(self) -> int:
        return self.config.size("hidden_size")

    @property
    def depth(self) -> int:
        return self.config.size("num_hidden_layers", most=_MOST_LAYERS)

    @property
    def head_dim(self) -> int:
        implied = min(max(self.hidden_size // self.config.size("num_attention_heads"), 1), _LARGEST_HEAD)
        return self.config.size("head_dim", implied, most=_LARGEST_HEAD)

    def model(self, layers: Sequence[LayerSpec]) -> ModelSpec:
        vocab_size = self.config.size("vocab_size")
        embedding, head = self._embedding_and_head(vocab_size)
        rope = describe_rope(self.config, self.head_dim, partial=self.partial_rope)
        norm = self.norm(f"{self.prefix}.norm")
        return ModelSpec(self.hidden_size, vocab_size, rope, tuple(layers), embedding, norm, head)

    def attention_layers(self, window: int | None = None, first_windowed: int = 0) -> list[LayerSpec]:
        """Layers from `first_windowed` on see only `window` tokens, unless the config lists each layer's type."""
        kinds = ("full_attention", "sliding_attention")
        usual = [kinds[window is not None and index >= first_windowed] for index in range(self.depth)]
        layers = []
        for index, kind in enumerate(self.layer_types(kinds, usual)):
            module, sliding = f"{self.prefix}.layers.{index}", kind == "sliding_attention"
            if sliding and window is None:
                why = "this model has no sliding window in use. Correct layer_types, or the model_type"
                self.config.refuse("layer_types", why)
            layers.append(self.layer(index, module, self.attention(module, window if sliding else None)))
        return layers

    def layer_types(self, supported: tuple[str, ...], default: list[str]) -> list[str]:
        kinds = self.config.items("layer_types", str, default)[:_MOST_LAYERS]
        self.config.require(len(kinds) == self.depth, "layer_types", "as long as num_hidden_layers says")
        if unknown := sorted(set(kinds) - set(supported)):
            why = f"this architecture has no {', '.join(unknown)} layers. Choose another model"
            self.config.refuse("layer_types", why, "unsupported_architecture")
        return kinds

    def layer(self, index: int, module: str, mixer: AttentionSpec | DeltaNetSpec) -> LayerSpec:
        self.config.choice("hidden_act", ("silu", "swish"), "unsupported_activation")
        hidden, width = self.hidden_size, self.config.size("intermediate_size")
        mlp = MlpSpec(
            gate=self.inventory.matrix(f"{module}.mlp.gate_proj", width, hidden, bias=self.mlp_bias),
            up=self.inventory.matrix(f"{module}.mlp.up_proj", width, hidden, bias=self.mlp_bias),
            down=self.inventory.matrix(f"{module}.mlp.down_proj", hidden, width, bias=self.mlp_bias),
        )
        norms = self.norm(f"{module}.input_layernorm"), self.norm(f"{module}.post_attention_layernorm")
        return LayerSpec(index, norms[0], mixer, norms[1], mlp)

    def attention(self, layer: str, window: int | None = None) -> AttentionSpec:
        module, hidden, head_dim = f"{layer}.self_attn", self.hidden_size, self.head_dim
        heads = self.config.size("num_attention_heads")
        kv_heads = self.config.size("num_key_value_heads", heads)
        self.config.require(heads % kv_heads == 0, "num_key_value_heads", "a divisor of num_attention_heads")
        self.inventory.use_kv_scales(module)

        def projection(name: str, count: int) -> Matrix:
            return self.inventory.matrix(f"{module}.{name}", count * head_dim, hidden, bias=self.qkv_bias)

        return AttentionSpec(
            module=module,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            q=projection("q_proj", 2 * heads if self.gated_attention else heads),
            k=projection("k_proj", kv_heads),
            v=projection("v_proj", kv_heads),
            out=self.inventory.matrix(f"{module}.o_proj", hidden, heads * head_dim, bias=self.out_bias),
            q_norm=self.norm(f"{module}.q_norm", head_dim) if self.qk_norm else None,
            k_norm=self.norm(f"{module}.k_norm", head_dim) if self.qk_norm else None,
            window=window,
            gated=self.gated_attention,
        )

    def norm(self, module: str, width: int | None = None) -> Norm:
        weight = self.inventory.vector(f"{module}.weight", width or self.hidden_size)
        return Norm(weight, self.config.number("rms_norm_eps", 1e-6, most=1), self.norm_offset)

    def _embedding_and_head(self, vocab_size: int) -> tuple[Matrix, Matrix]:
        """A stored head is used even if the config ties it: it may have been quantized or trained apart."""
        modules = [f"{self.prefix}.embed_tokens", "lm_head"]
        if self.config.flag("tie_word_embeddings"):
            modules = [module for module in modules if self.inventory.holds(module)] or modules[:1]
        found = [self.inventory.matrix(module, vocab_size, self.hidden_size, quantize=False) for module in modules]
        return found[0], found[-1]
