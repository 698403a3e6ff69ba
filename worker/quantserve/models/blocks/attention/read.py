"""Find attention's sizes in a config, and its weights in a checkpoint."""

from __future__ import annotations

from quantserve.models.blocks.attention.spec import AttentionSpec
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.rope import RopeSpec
from quantserve.models.describe.split import consecutive
from quantserve.models.describe.tensors import Matrix, Norm

LARGEST_HEAD = 4096


def read_head_dim(config: Config) -> int:
    implied = config.size("hidden_size") // config.size("num_attention_heads")
    return config.size("head_dim", min(max(implied, 1), LARGEST_HEAD), most=LARGEST_HEAD)


def read_heads(config: Config) -> tuple[int, int]:
    """Of queries, and of keys and values."""
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    config.require(heads % kv_heads == 0, "num_key_value_heads", "a divisor of num_attention_heads")
    return heads, kv_heads


def read_window(config: Config) -> int | None:
    return config.size("sliding_window") if config.has("sliding_window") else None


def read_windows(decoder: Decoder, window: int | None = None, first_windowed: int = 0) -> list[int | None]:
    """Each layer's window. Those from `first_windowed` on have `window`, unless the config lists the layers' types."""
    usual = ["full_attention"] * decoder.depth
    if window is not None:
        for index in range(first_windowed, decoder.depth):
            usual[index] = "sliding_attention"
    return _windows(decoder, window, usual)


def read_alternating_windows(decoder: Decoder, window: int | None, period: int) -> list[int | None]:
    """As `read_windows`, where the last layer of each `period` has full attention and the others a window."""
    usual = ["sliding_attention"] * decoder.depth
    for index in range(period - 1, decoder.depth, period):
        usual[index] = "full_attention"
    return _windows(decoder, window, usual)


def _windows(decoder: Decoder, window: int | None, usual: list[str]) -> list[int | None]:
    kinds = decoder.layer_types(("full_attention", "sliding_attention"), usual)
    if window is None and "sliding_attention" in kinds:
        why = "this model has no sliding window in use. Correct layer_types, or the model_type"
        decoder.config.refuse("layer_types", why)
    return [window if kind == "sliding_attention" else None for kind in kinds]


def read_attention(
    decoder: Decoder,
    module: str,
    *,
    rope: RopeSpec | None,
    window: int | None = None,
    scale: float | None = None,
    qkv_bias: bool = False,
    out_bias: bool = False,
    qk_norm: bool = False,
    norms_span_heads: bool = False,
    gated: bool = False,
    fused: bool = False,
    v_name: str = "v_proj",
) -> AttentionSpec:
    """Without a `scale`, scores are divided by the square root of the head size. `fused` means one `qkv_proj`."""
    config, inventory, hidden = decoder.config, decoder.inventory, decoder.hidden_size
    head_dim = read_head_dim(config)
    heads, kv_heads = read_heads(config)
    inventory.use_kv_scales(module)

    def projection(name: str, count: int) -> Matrix:
        return inventory.matrix(f"{module}.{name}", count * head_dim, hidden, bias=qkv_bias)

    def norm(name: str, count: int) -> Norm:
        return decoder.norm(f"{module}.{name}", count * head_dim if norms_span_heads else head_dim)

    counts = [2 * heads if gated else heads, kv_heads, kv_heads]
    if fused:
        qkv = projection("qkv_proj", sum(counts))
        q, k, v = map(qkv.take, consecutive([count * head_dim for count in counts]))
    else:
        q, k, v = map(projection, ("q_proj", "k_proj", v_name), counts)
    return AttentionSpec(
        module=module,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        q=q,
        k=k,
        v=v,
        out=inventory.matrix(f"{module}.o_proj", hidden, heads * head_dim, bias=out_bias),
        scale=head_dim**-0.5 if scale is None else scale,
        rope=rope,
        q_norm=norm("q_norm", heads) if qk_norm else None,
        k_norm=norm("k_norm", kv_heads) if qk_norm else None,
        norms_span_heads=norms_span_heads,
        window=window,
        gated=gated,
    )
