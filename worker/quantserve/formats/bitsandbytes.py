"""bitsandbytes: NF4 and FP4, with or without double quantization, and LLM.int8."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from quantserve.checkpoint import Checkpoint, TensorInfo
from quantserve.checkpoint.tensors import DTYPES, FLOATS
from quantserve.errors import CheckpointError
from quantserve.formats.module import USE_ANOTHER, Module, a_few_modules, ceil_div
from quantserve.formats.scaled import ScaledWeight, Scales, summary
from quantserve.formats.stored import StoredWeight

if TYPE_CHECKING:
    from torch import Tensor

    from quantserve_kernels.weight import QuantWeight

_STATE = "weight.quant_state.bitsandbytes__"
_BLOCK_SIZES = (64, 128, 32, 256, 512, 1024, 2048, 4096)  # the usual ones first


@dataclass(frozen=True, kw_only=True)
class FourBitWeight(StoredWeight):
    checkpoint: Checkpoint
    state_name: str
    packed: TensorInfo  # flat bytes, whatever type they were stored as

    def load(self, rows: range, columns: range) -> QuantWeight:
        from quantserve.formats.decoding import block_weight, covering, finite

        self.check_rectangle(rows, columns)
        state, width = self._read_state(), self.shape[1]
        blocks = covering(range(rows.start * width, rows.stop * width), state["blocksize"])
        scales = finite(self._absmax(blocks, state), f"{self.module}.weight.absmax")
        table = self._read("quant_map")
        return block_weight(self._codes(rows, columns), table, scales, state["blocksize"], rows, columns, width)

    def _codes(self, rows: range, columns: range) -> Tensor:
        from quantserve.formats.decoding import covering, trim, unpack

        def high_nibble_first(packed: Tensor) -> Tensor:
            return unpack((packed >> 4).bitwise_or_(packed << 4), 4)

        height, width = self.shape
        if width % 2 == 0:
            packed = self.checkpoint.read(self.packed.view(height, width // 2), rows, covering(columns, 2))
            return trim(high_nibble_first(packed), columns, 2)
        flat = range(rows.start * width, rows.stop * width)
        codes = trim(high_nibble_first(self.checkpoint.read(self.packed, covering(flat, 2))), flat, 2)
        return codes.view(-1, width)[:, columns.start : columns.stop].contiguous()

    def _absmax(self, blocks: range, state: dict[str, Any]) -> Tensor:
        from quantserve.formats.decoding import covering, trim

        absmax = self._read("absmax", blocks)
        if absmax.is_floating_point():
            return absmax
        size = state["nested_blocksize"]
        outer = self._read("nested_absmax", covering(blocks, size)).repeat_interleave(size)
        inner = self._read("nested_quant_map").index_select(0, absmax.int())
        return inner.mul_(trim(outer, blocks, size)).add_(state["nested_offset"])

    def _read_state(self) -> dict[str, Any]:
        """The JSON that bitsandbytes keeps in a tensor, checked against the other tensors."""
        from quantserve.formats.decoding import corrupt

        tensors = self.checkpoint.under(f"{self.module}.weight")
        try:
            state = json.loads(self.checkpoint.read_bytes(self.state_name, 4096))
            if tuple(state["shape"]) != self.shape:
                raise ValueError(f"it gives the shape {state['shape']}, and config.json implies {list(self.shape)}")
            count, levels = math.prod(self.shape), [("blocksize", "absmax")]
            if tensors["absmax"].dtype == "U8":
                levels.append(("nested_blocksize", "nested_absmax"))
                state["nested_offset"] = float(state["nested_offset"])
            for key, name in levels:
                if type(state[key]) is not int or state[key] not in _BLOCK_SIZES:
                    raise ValueError(f"its {key} is {state[key]}")
                if (count := ceil_div(count, state[key])) != tensors[name].numel:
                    raise ValueError(f"its {key} does not fit {name}")
        except KeyError as error:
            raise corrupt(self.state_name, f"it lacks {error}") from None
        except (ValueError, TypeError, RecursionError) as error:
            raise corrupt(self.state_name, str(error)) from None
        return state

    def _read(self, suffix: str, span: range | None = None) -> Tensor:
        return self.checkpoint.read(f"{self.module}.weight.{suffix}", span)


@dataclass(frozen=True, kw_only=True)
class Int8Weight(ScaledWeight):
    def load(self, rows: range, columns: range) -> QuantWeight:
        _check_layout(self.checkpoint, self.module)
        return super().load(rows, columns)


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
        _check_layout(checkpoint, module)


def _check_layout(checkpoint: Checkpoint, module: str) -> None:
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
    absmax = module.claim("weight.absmax", [*FLOATS, "U8"], *((ceil_div(count, size),) for size in _BLOCK_SIZES))
    if absmax.dtype == "U8":
        module.claim("weight.nested_absmax", ["F32"], *((ceil_div(absmax.numel, size),) for size in _BLOCK_SIZES))
        module.claim("weight.nested_quant_map", ["F32"], (256,))
    block = next(size for size in _BLOCK_SIZES if ceil_div(count, size) == absmax.numel)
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
