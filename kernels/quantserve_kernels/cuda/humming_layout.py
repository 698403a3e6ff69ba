"""Weights in the layout of the `humming-kernels` package, whose matmul has tensor cores from sm_75 on.

Importing this imports that package. Activations keep their 16 bits.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, replace

import torch
from humming.config import LayerConfig
from humming.forward import humming_forward
from humming.ops import get_stream_k_locks_numel
from humming.schema import HummingWeightSchema
from humming.transform import prepare_layer_config, transform_humming_tensors
from humming.tune import get_heuristics_config
from torch import Tensor

from quantserve_kernels.cuda.gpu import Gpu
from quantserve_kernels.cuda.methods import BUCKETS, Method
from quantserve_kernels.weight import Codes, QuantWeight

_TYPES = {
    (Codes.INTEGER, 4): "uint4",
    (Codes.INTEGER, 8): "uint8",
    (Codes.E2M1, 4): "float4e2m1",
    (Codes.E4M3, 8): "float8e4m3",
}
_GROUP_SIZES = (16, 32, 64, 128, 256)
_ANY_ROWS = 2**30


@dataclass(frozen=True, eq=False)
class HummingWeight:
    shape: tuple[int, int]
    dtype: torch.dtype
    source: Tensor | None  # as a PackedWeight's
    config: LayerConfig  # weights with equal ones share their kernels
    tuning: str  # which kernel takes which numbers of rows
    tensors: dict[str, Tensor]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (*self.tensors.values(), self.source) if part is not None)

    def clone(self) -> HummingWeight:
        return replace(self, tensors={name: tensor.clone() for name, tensor in self.tensors.items()})


class Humming:
    def __init__(self, gpu: Gpu, dtype: torch.dtype) -> None:
        self._gpu, self._dtype = gpu, dtype
        # Launches run one after another, so they can share these.
        self._locks = torch.zeros(get_stream_k_locks_numel(gpu.device.index), dtype=torch.int32, device=gpu.device)
        self.method = Method("humming", self._multiply)

    def pack(self, weight: QuantWeight) -> HummingWeight | None:
        """None if it has no kernel for this weight."""
        if (weight.kind, weight.bits) not in _TYPES or weight.offsets is not None:
            return None
        shape, source = weight.shape, None
        weight = replace(weight, scales=weight.scales.float()).to(self._gpu.device)
        if weight.group_index is not None:
            weight, source = weight.regular(32)
        (outputs, columns), groups = weight.shape, weight.scales.shape[1]
        has_whole_groups = weight.group_size in _GROUP_SIZES and columns == groups * weight.group_size
        if outputs % 8 or columns % 32 or not (groups == 1 or has_whole_groups):
            return None

        schema = HummingWeightSchema(
            b_dtype=_TYPES[weight.kind, weight.bits],
            weight_scale_group_size=0 if groups == 1 else weight.group_size,
            has_zero_point=weight.zeros is not None,
            is_fp_zero_point=weight.zeros is not None,
        )
        config = prepare_layer_config(
            outputs, columns, schema,
            pad_n_to_multiple=256, pad_k_to_multiple=128, torch_dtype=self._dtype, device=self._gpu.device.index,
        )  # fmt: skip
        tensors = transform_humming_tensors(config, _plain_tensors(weight, self._dtype))
        source = None if source is None else source.int()
        return HummingWeight(shape, self._dtype, source, config, self._tuning(config), tensors)

    def forget_failure(self) -> None:
        self._locks.zero_()

    def _tuning(self, config: LayerConfig) -> str:
        """Its own choice for each of our buckets. Left alone, it would compile up to 60 kernels for a shape."""
        kernels = [get_heuristics_config(config, rows, device=self._gpu.device.index) for rows in BUCKETS]
        limits = [0, *BUCKETS[:-1], _ANY_ROWS]
        return json.dumps(list(zip(limits, limits[1:], kernels, strict=False)))

    def _multiply(self, x: Tensor, weight: HummingWeight, bias: Tensor | None, out: Tensor) -> None:
        is_direct = out.dtype == x.dtype and out.is_contiguous() and out.storage_offset() % 8 == 0
        result = out if is_direct else self._gpu.empty(*out.shape, dtype=x.dtype)
        humming_forward(
            weight.config, x, outputs=result, locks=self._locks, tuning_config=weight.tuning, **weight.tensors
        )
        if bias is not None:
            torch.add(result, bias, out=out)
        elif not is_direct:
            out.copy_(result)


def _plain_tensors(weight: QuantWeight, dtype: torch.dtype) -> dict[str, Tensor]:
    """As a checkpoint in its own format holds them: codes from the low bits up, and unsigned zero points."""
    codes = weight.codes if weight.bits == 8 else weight.codes[:, ::2] | weight.codes[:, 1::2] << 4
    scales = weight.scales if weight.row_scale is None else weight.scales * weight.row_scale[:, None]
    tensors = {"weight": codes.contiguous().view(torch.int32), "weight_scale": scales.to(dtype)}
    if weight.zeros is not None:
        tensors["zero_point"] = weight.zeros.to(dtype) + 2 ** (weight.bits - 1)
    return tensors
