"""Find a Mamba-2 block in a checkpoint."""

from __future__ import annotations

from quantserve.models.blocks.mamba.spec import MambaSpec
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.split import consecutive
from quantserve.models.describe.tensors import Vector

_LARGEST_FLOAT32 = 3.4e38


def read_mamba(decoder: Decoder, module: str) -> MambaSpec:
    config, inventory, hidden = decoder.config, decoder.inventory, decoder.hidden_size
    config.choice("mamba_hidden_act", ("silu", "swish"), "unsupported_activation")
    if config.has("time_step_limit") and not _is_unlimited(config.values["time_step_limit"]):
        why = "transformers applies such a limit to prompts and not to answers. Remove the key, or choose another model"
        config.refuse("time_step_limit", why, "unsupported_architecture")
    heads, groups = config.size("mamba_num_heads", 128), config.size("n_groups", 8)
    if heads % groups:
        config.require(False, "n_groups", "a divisor of mamba_num_heads")
        groups = 1
    width = heads * config.size("mamba_head_dim", 64)
    states = groups * config.size("ssm_state_size", 128)
    channels = [width, states, states]
    bias = config.flag("use_bias")

    def by_channel(name: str, *shape: int) -> tuple[Vector, ...]:
        return tuple(map(inventory.vector(f"{module}.{name}", sum(channels), *shape).take, consecutive(channels)))

    outputs = [width, *channels, heads]
    in_proj = inventory.matrix(f"{module}.in_proj", sum(outputs), hidden, bias=bias)
    z, *xbc, dt = map(in_proj.take, consecutive(outputs))
    return MambaSpec(
        heads=heads,
        groups=groups,
        xbc=tuple(xbc),
        convolution=by_channel("conv1d.weight", 1, config.size("conv_kernel", 4, least=2)),
        convolution_bias=by_channel("conv1d.bias") if config.flag("use_conv_bias", True) else (),
        z=z,
        dt=dt,
        dt_bias=inventory.vector(f"{module}.dt_bias", heads),
        a_log=inventory.vector(f"{module}.A_log", heads),
        skip=inventory.vector(f"{module}.D", heads),
        norm=decoder.norm(f"{module}.norm", width),
        out=inventory.matrix(f"{module}.out_proj", hidden, width, bias=bias),
    )


def _is_unlimited(limits: object) -> bool:
    """Strict JSON has no infinity, so some configs have a huge number in its place."""
    match limits:
        case [0, float(highest)]:
            return highest >= _LARGEST_FLOAT32
    return False
