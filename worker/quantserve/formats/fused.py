"""Matrices that are stored as one tensor, as a layer's experts may be. Each is a module in any format, by slicing."""

from __future__ import annotations

from dataclasses import dataclass, replace

from quantserve.checkpoint import Checkpoint, TensorInfo
from quantserve.errors import CheckpointError
from quantserve.formats.detect import describe_module
from quantserve.formats.module import Module
from quantserve.formats.stored import StoredWeight

# A fused tensor that is a bare parameter has its scales beside it, as in `down_proj_scale_inv`.
_AS_IN_A_MODULE = {"scale": "weight_scale", "scale_inv": "weight_scale_inv", "scale_2": "weight_scale_2"}


@dataclass(frozen=True, kw_only=True)
class Arrangement:
    """How a matrix lies in its slice of a fused tensor."""

    transposed: bool = False  # inputs come first
    parity: int | None = None  # it has only the even outputs (0) or the odd ones (1)

    def view(self, info: TensorInfo, outputs: int) -> TensorInfo:
        """Of any of its tensors. One that fits no arrangement stays as it is, for the format to refuse."""
        if self.transposed and len(info.shape) == 2:
            info = info.transposed()
        if self.parity is not None and info.shape[:1] == (2 * outputs,):
            info = info.every_other(self.parity)
        return info


PLAIN = Arrangement()


def fused_tensors(checkpoint: Checkpoint, name: str) -> dict[str, str]:
    """The full name of each of its tensors, by the name that it would have in an ordinary module."""
    found = {suffix: f"{name}.{suffix}" for suffix in checkpoint.under(name)}
    found |= {_AS_IN_A_MODULE.get(suffix, suffix): f"{name}_{suffix}" for suffix in checkpoint.under(name, "_")}
    if name in checkpoint.tensors:
        found["weight"] = name
    return found


def describe_fused(
    checkpoint: Checkpoint, name: str, count: int, shape: tuple[int, int], quantize: str | None, order: Arrangement
) -> list[StoredWeight]:
    """As `describe_weight`, for each of `count` matrices. They are named `name.0` and so on."""
    names = fused_tensors(checkpoint, name)
    if not names:
        raise CheckpointError.of("missing_tensor", f"{name} is missing. Download or export the checkpoint again.")
    rows = "" if order.parity is None else f"[{order.parity}::2]"
    weights = []
    for index in range(count):
        slices = {suffix: _slice(checkpoint, full_name, index, count) for suffix, full_name in names.items()}
        tensors = {suffix: order.view(info, shape[0]) for suffix, info in slices.items()}
        module = Module(checkpoint, f"{name}.{index}{rows}", shape, tensors)
        weight = describe_module(module, quantize)
        weights.append(replace(weight, tensors=frozenset(names[suffix] for suffix in module.claimed)))
    return weights


def _slice(checkpoint: Checkpoint, name: str, index: int, count: int) -> TensorInfo:
    info = checkpoint.tensors[name]
    if info.numel == 1:  # one scale for all of them
        return info
    if info.shape[0] != count:
        raise CheckpointError.of(
            "shape_mismatch",
            f"{name} is {info}, but config.json implies that it holds {count} matrices. "
            "Use the config that was saved with these weights.",
        )
    return info.entry(index)
