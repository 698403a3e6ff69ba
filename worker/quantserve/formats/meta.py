"""Meta's SpinQuant and QLoRA: 4-bit integers stored a byte each, and an 8-bit embedding and output."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from quantserve.checkpoint import TensorInfo
from quantserve.checkpoint.tensors import FLOATS
from quantserve.formats.format import Format
from quantserve.formats.module import Module
from quantserve.formats.scaled import ScaledWeight, Scales, summary

if TYPE_CHECKING:
    from torch import Tensor

_SCHEME = "int4_weight_int8_dynamic_activation"


@dataclass(frozen=True, kw_only=True)
class AdaptedWeight(ScaledWeight):
    down: TensorInfo
    up: TensorInfo
    adaptor_scale: float

    def load_low_rank(self, rows: range, columns: range) -> tuple[Tensor, Tensor]:
        down = self.checkpoint.read(self.down, None, columns).float()
        up = self.checkpoint.read(self.up, rows).float()
        return down, up * self.adaptor_scale


def describe(module: Module) -> ScaledWeight | None:
    in_layer = ".layers." in module.name
    if module.method != "meta" or not (in_layer or "scales" in module or module.dtype_of("weight") == "I8"):
        return None
    codes = module.claim("weight", ["I8"], module.shape)
    scales = Scales.claim(module, "scales", FLOATS, group=module.settings.get("group_size"))
    zeros = module.claim_if_present("zeros", ["I8", *FLOATS], module.tensors["scales"].shape)
    zeros = zeros and zeros.view(*scales.tensor.shape)
    if not in_layer:
        return ScaledWeight(**summary(module, "meta-int8", 8, scales, zeros), codes=codes)

    outputs, inputs = module.shape
    is_rotated = module.settings.get("spinquant") and module.name.endswith(".down_proj")
    if is_rotated and inputs.bit_count() != 1:
        raise module.unsupported(f"needs SpinQuant's Hadamard rotation at a width that is no power of two, {inputs}")
    rest: dict[str, Any] = {"codes": codes, "hadamard_size": inputs if is_rotated else None}
    if module.settings.get("lora_scale") is None:
        name = "meta-spinquant-int4" if module.settings.get("spinquant") else "meta-int4"
        return ScaledWeight(**summary(module, name, 4, scales, zeros), **rest)

    rank = (*module.claim("adaptor.A.weight", FLOATS).shape, 0)[0]
    down = module.claim("adaptor.A.weight", FLOATS, (rank, inputs))
    up = module.claim("adaptor.B.weight", FLOATS, (outputs, rank))
    fields = summary(module, "meta-qlora-int4", 4, scales, zeros)
    fields["resident_bits"] += 32 * (down.numel + up.numel) / codes.numel
    scale = module.settings["lora_scale"]
    return AdaptedWeight(**fields, **rest, has_low_rank=True, down=down, up=up, adaptor_scale=scale)


def unsupported_feature(settings: dict[str, Any]) -> str | None:
    if str(settings.get("scheme") or _SCHEME).lower() != _SCHEME:
        return f"Meta's scheme {settings['scheme']!r:.60}"
    if not isinstance(settings.get("lora_scale"), int | float | None):
        return f"the adaptor scale {settings['lora_scale']!r:.60}"
    return None


FORMAT = Format(
    method="meta",
    describe=describe,
    weight_types=lambda checkpoint: {"int4"},
    unsupported_feature=unsupported_feature,
)
