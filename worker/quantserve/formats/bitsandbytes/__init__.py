"""bitsandbytes: NF4 and FP4, with or without double quantization, and LLM.int8."""

from __future__ import annotations

import math
from dataclasses import dataclass

from quantserve.checkpoint import Checkpoint, TensorInfo
from quantserve.checkpoint.tensors import DTYPES, FLOATS
from quantserve.errors import CheckpointError
from quantserve.formats.format import Format
from quantserve.formats.module import USE_ANOTHER, Module, a_few_modules, ceil_div
from quantserve.formats.scaled import ScaledWeight, Scales, summary
from quantserve.formats.stored import StoredWeight

_STATE = "weight.quant_state.bitsandbytes__"
BLOCK_SIZES = (64, 128, 32, 256, 512, 1024, 2048, 4096)  # the usual ones first


@dataclass(frozen=True, kw_only=True)
class FourBitWeight(StoredWeight):
    decoder = "quantserve.formats.bitsandbytes.decode:decode_four_bit"
    unpacks_anywhere = True

    checkpoint: Checkpoint
    state_name: str
    packed: TensorInfo  # flat bytes, whatever type they were stored as


@dataclass(frozen=True, kw_only=True)
class Int8Weight(ScaledWeight):
    decoder = "quantserve.formats.bitsandbytes.decode:decode_int8"
    unpacks_anywhere = True


def describe(module: Module) -> StoredWeight | None:
    stored_as = module.dtype_of("weight") if module.method == "bitsandbytes" else None
    if "SCB" in module or stored_as == "I8":
        return _describe_int8(module)
    if any(suffix.startswith("weight.") for suffix in module.tensors) or stored_as == "U8":
        return _describe_four_bit(module)
    return None


def weight_types(checkpoint: Checkpoint) -> set[str]:
    """From the tensors, since int8 checkpoints declare fp4 as well."""
    endings = {"nf4": f"{_STATE}nf4", "fp4": f"{_STATE}fp4", "int8": ".SCB"}
    return {kind for kind, ending in endings.items() if any(name.endswith(ending) for name in checkpoint.tensors)}


def check_layouts(checkpoint: Checkpoint) -> None:
    """Loading checks every module; this checks a few beforehand."""
    for module in a_few_modules(checkpoint, "weight_format"):
        check_layout(checkpoint, module)


def check_layout(checkpoint: Checkpoint, module: str) -> None:
    name = f"{module}.weight_format"
    if name in checkpoint.tensors and any(checkpoint.read_bytes(name, 1)):
        message = f"{name} names a GPU's tiled layout, which is not supported. {USE_ANOTHER}"
        raise CheckpointError.of("unsupported_format", message)


def _describe_four_bit(module: Module) -> FourBitWeight:
    count = math.prod(module.shape)
    kind = "fp4" if f"{_STATE}fp4" in module else "nf4"
    module.claim(_STATE + kind, ["U8"])
    module.claim("weight.quant_map", ["F32"], (16,))
    packed = module.claim("weight", list(DTYPES))
    if packed.nbytes != ceil_div(count, 2):
        raise module.mismatch("weight", f"{ceil_div(count, 2)} bytes of 4-bit codes")
    absmax = module.claim("weight.absmax", [*FLOATS, "U8"], *((ceil_div(count, size),) for size in BLOCK_SIZES))
    if absmax.dtype == "U8":
        module.claim("weight.nested_absmax", ["F32"], *((ceil_div(absmax.numel, size),) for size in BLOCK_SIZES))
        module.claim("weight.nested_quant_map", ["F32"], (256,))
    block = next(size for size in BLOCK_SIZES if ceil_div(count, size) == absmax.numel)
    return FourBitWeight(
        **module.summary(f"bitsandbytes-{kind}", bits=4, group_size=math.gcd(module.shape[1], block), group_bits=32),
        state_name=f"{module.name}.{_STATE}{kind}",
        packed=packed.view(packed.nbytes, dtype="U8"),
    )


def _describe_int8(module: Module) -> Int8Weight:
    codes = module.claim("weight", ["I8"], module.shape)
    module.claim("SCB", FLOATS, module.shape[:1])
    scales = Scales.claim(module, "SCB", FLOATS)
    module.claim_if_present("weight_format", ["U8"], (), (1,))
    return Int8Weight(**summary(module, "bitsandbytes-int8", 8, scales), codes=codes, divisor=127.0)


FORMAT = Format(
    method="bitsandbytes",
    marker="absmax",
    describe=describe,
    weight_types=weight_types,
    check_samples=check_layouts,
)
