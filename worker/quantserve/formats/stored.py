"""A matrix as a checkpoint stores it: what the plan and the loader know of any format."""

from __future__ import annotations

import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from quantserve.checkpoint.tensors import check_range

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from quantserve_kernels.weight import Weight


@dataclass(frozen=True, kw_only=True)
class StoredWeight:
    """Made from headers alone, without torch. It can be pickled."""

    decoder: ClassVar[str]
    """`module:function`, called with the weight, rows and columns. It is named, not imported, since it needs torch."""
    unpacks_anywhere: ClassVar[bool] = False
    """Its decoder also takes a device, to which it sends the codes while they are still packed."""

    module: str
    shape: tuple[int, int]  # outputs, inputs
    format: str  # as `inspect` shows it
    tensors: frozenset[str]  # every stored tensor that it accounts for, the bias aside
    bits_per_weight: float  # as stored, scales included
    resident_bits: float  # as a kernel will hold it
    group_size: int = 1  # cutting the inputs at a multiple of this cuts no group
    act_order: bool = False  # then a group's inputs lie anywhere, and any cut divides it
    hadamard_size: int | None = None  # the input must first go through `Ops.hadamard`
    has_low_rank: bool = False

    def load(self, rows: range, columns: range) -> Weight:
        """Any rectangle of the matrix, reading little more than that. Any other range raises IndexError."""
        check_range(rows, self.shape[0])
        check_range(columns, self.shape[1])
        return pkgutil.resolve_name(self.decoder)(self, rows, columns)

    def load_onto(self, rows: range, columns: range, device: torch.device) -> Weight:
        """As `load`. A GPU unpacks codes far sooner than its host, and they travel in half the bytes."""
        if device.type == "cpu" or not self.unpacks_anywhere:
            return self.load(rows, columns).to(device)
        check_range(rows, self.shape[0])
        check_range(columns, self.shape[1])
        return pkgutil.resolve_name(self.decoder)(self, rows, columns, device).to(device)

    def load_low_rank(self, rows: range, columns: range) -> tuple[Tensor, Tensor]:
        """A [rank, columns] and B [rows, rank], scaled so that the layer adds `B @ A @ x`."""
        raise TypeError(f"{self.module} has no low-rank part")
