"""Decodes bitsandbytes, whose 4-bit types are scaled in blocks of the flattened matrix."""

from __future__ import annotations

import json
import math
from typing import Any

import torch
from torch import Tensor

from quantserve.checkpoint import TensorInfo
from quantserve.formats.bitsandbytes import BLOCK_SIZES, FourBitWeight, Int8Weight, check_layout
from quantserve.formats.decoding import CPU, block_weight, corrupt, covering, finite, trim, unpack
from quantserve.formats.module import ceil_div
from quantserve.formats.scaled.decode import decode as decode_scaled
from quantserve_kernels.weight import QuantWeight

_MAX_STATE_BYTES = 4096


def decode_int8(weight: Int8Weight, rows: range, columns: range, device: torch.device = CPU) -> QuantWeight:
    check_layout(weight.checkpoint, weight.module)
    return decode_scaled(weight, rows, columns, device)


def decode_four_bit(weight: FourBitWeight, rows: range, columns: range, device: torch.device = CPU) -> QuantWeight:
    state = _read_state(weight)
    width = weight.shape[1]
    blocks = covering(range(rows.start * width, rows.stop * width), state["blocksize"])
    scales = finite(_read_absmax(weight, blocks, state), f"{weight.module}.weight.absmax")
    table = _read(weight, "quant_map")
    codes = _read_codes(weight, rows, columns, device)
    return block_weight(codes, table, scales, state["blocksize"], rows, columns, width)


def _read_codes(weight: FourBitWeight, rows: range, columns: range, device: torch.device) -> Tensor:
    height, width = weight.shape
    if width % 2 == 0:
        packed = weight.checkpoint.read(weight.packed.view(height, width // 2), rows, covering(columns, 2)).to(device)
        return trim(_unpack_high_nibble_first(packed), columns, 2)
    # Every other row starts in the middle of a byte, so whole rows are read.
    flat = range(rows.start * width, rows.stop * width)
    packed = weight.checkpoint.read(weight.packed, covering(flat, 2)).to(device)
    codes = trim(_unpack_high_nibble_first(packed), flat, 2)
    return codes.view(-1, width)[:, columns.start : columns.stop].contiguous()


def _unpack_high_nibble_first(packed: Tensor) -> Tensor:
    return unpack((packed >> 4).bitwise_or_(packed << 4), 4)


def _read_absmax(weight: FourBitWeight, blocks: range, state: dict[str, Any]) -> Tensor:
    absmax = _read(weight, "absmax", blocks)
    if absmax.is_floating_point():
        return absmax
    # Double quantization: the scales are themselves codes, with a table, scales and an offset of their own.
    size = state["nested_blocksize"]
    outer = _read(weight, "nested_absmax", covering(blocks, size)).repeat_interleave(size)
    inner = _read(weight, "nested_quant_map").index_select(0, absmax.int())
    return inner.mul_(trim(outer, blocks, size)).add_(state["nested_offset"])


def _read_state(weight: FourBitWeight) -> dict[str, Any]:
    """The JSON that bitsandbytes keeps in a tensor, checked against the other tensors."""
    tensors = weight.checkpoint.under(f"{weight.module}.weight")
    try:
        state = json.loads(weight.checkpoint.read_bytes(weight.state_name, _MAX_STATE_BYTES))
        if tuple(state["shape"]) != weight.shape:
            raise ValueError(f"it gives the shape {state['shape']}, and config.json implies {list(weight.shape)}")
        _check_block_size(state, "blocksize", math.prod(weight.shape), tensors, "absmax")
        if tensors["absmax"].dtype == "U8":
            state["nested_offset"] = float(state["nested_offset"])
            _check_block_size(state, "nested_blocksize", tensors["absmax"].numel, tensors, "nested_absmax")
    except KeyError as error:
        raise corrupt(weight.state_name, f"it lacks {error}") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise corrupt(weight.state_name, str(error)) from None
    return state


def _check_block_size(state: dict[str, Any], key: str, count: int, tensors: dict[str, TensorInfo], scales: str) -> None:
    """`count` values in blocks of this size must have one of `scales` for each block."""
    if type(state[key]) is not int or state[key] not in BLOCK_SIZES:
        raise ValueError(f"its {key} is {state[key]}")
    if ceil_div(count, state[key]) != tensors[scales].numel:
        raise ValueError(f"its {key} does not fit {scales}")


def _read(weight: FourBitWeight, suffix: str, span: range | None = None) -> Tensor:
    return weight.checkpoint.read(f"{weight.module}.weight.{suffix}", span)
