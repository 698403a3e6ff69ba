"""Find a Gated DeltaNet in a checkpoint, whose projections may be stored in either of two ways."""

from __future__ import annotations

from dataclasses import replace

from quantserve.models.blocks.delta_net.spec import DeltaNetSpec, Runs
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.split import consecutive

_MOST_KEY_HEADS = 1024


def read_delta_net(decoder: Decoder, module: str, *, interleaved: bool = False) -> DeltaNetSpec:
    """If `interleaved`, one matrix holds the first key head's q, k, v and z, then the second's, and so on."""
    config, inventory, hidden = decoder.config, decoder.inventory, decoder.hidden_size
    config.choice("hidden_act", ("silu", "swish"), "unsupported_activation")  # it follows the convolution too
    heads = config.size("linear_num_value_heads", 32)
    key_heads = config.size("linear_num_key_heads", 16, most=_MOST_KEY_HEADS)
    if heads % key_heads:
        config.require(False, "linear_num_key_heads", "a divisor of linear_num_value_heads")
        key_heads = 1
    key_dim = config.size("linear_key_head_dim", 128)
    value_dim = config.size("linear_value_head_dim", 128)
    kernel_width = config.size("linear_conv_kernel_dim", 4, least=2)
    keys, values = key_heads * key_dim, heads * value_dim
    has_b_a = inventory.holds(f"{module}.in_proj_b_a")  # Qwen3-Next from GGUF, where nothing is interleaved
    interleaved = interleaved and not has_b_a

    def projections(name: str, *widths: int, quantize: bool = True) -> list[Runs]:
        matrix = inventory.matrix(f"{module}.{name}", sum(widths), hidden, quantize=quantize)
        turns = key_heads if interleaved else 1
        runs = [matrix.take(rows) for rows in consecutive([width // turns for width in widths] * turns)]
        return [tuple(runs[place :: len(widths)]) for place in range(len(widths))]

    if interleaved:
        q, k, v, z = projections("in_proj_qkvz", keys, keys, values, values)
        b, a = projections("in_proj_ba", heads, heads, quantize=False)
    else:
        q, k, v = projections("in_proj_qkv", keys, keys, values)
        [z] = projections("in_proj_z", values)
        if has_b_a:
            b, a = projections("in_proj_b_a", heads, heads, quantize=False)
        else:
            [a] = projections("in_proj_a", heads, quantize=False)
            [b] = projections("in_proj_b", heads, quantize=False)

    convolution = inventory.vector(f"{module}.conv1d.weight", 2 * keys + values, 1, kernel_width)
    return DeltaNetSpec(
        heads=heads,
        key_heads=key_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        qkv=(q, k, v),
        convolution=tuple(map(convolution.take, consecutive([keys, keys, values]))),
        z=z,
        a=a,
        b=b,
        a_log=inventory.vector(f"{module}.A_log", heads),
        dt_bias=inventory.vector(f"{module}.dt_bias", heads),
        norm=replace(decoder.norm(f"{module}.norm", value_dim), offset=0.0),
        out=inventory.matrix(f"{module}.out_proj", hidden, values),
    )
