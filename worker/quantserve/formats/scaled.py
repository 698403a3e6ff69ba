"""Row-major codes times a scale for each tensor, row, group or block: the layout that most newer formats share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from quantserve.checkpoint import Checkpoint, TensorInfo
from quantserve.checkpoint.tensors import FLOATS
from quantserve.formats.module import Module, ceil_div, fitting_group_size, widened
from quantserve.formats.stored import StoredWeight

if TYPE_CHECKING:
    from torch import Tensor

    from quantserve.formats.decoding import Groups
    from quantserve_kernels.weight import ActivationScheme, QuantWeight

SCALAR = ((), (1,), (1, 1))
POWERS_OF_TWO = ("U8", "F8_E8M0")  # a biased exponent
USUAL_BLOCK = [128, 128]


@dataclass(frozen=True)
class Scales:
    name: str
    tensor: TensorInfo  # two-dimensional
    rows: int  # that share a scale
    columns: int

    @classmethod
    def claim(
        cls, module: Module, suffix: str, dtypes: tuple[str, ...], *, group: Any = None, block: Any = None
    ) -> Scales:
        """The shape shows what shares a scale. A declared group or block settles it where the last one is partial."""
        info = module.claim(suffix, dtypes)
        outputs, inputs = module.shape
        height, width = (*info.shape, 1, 1)[:2] if len(info.shape) <= 2 else (0, 0)
        if (height, width) == (1, 1):
            sharing = outputs, inputs
        elif _is_block(block) and (height, width) == (ceil_div(outputs, block[0]), ceil_div(inputs, block[1])):
            sharing = block[0], block[1]
        elif height == outputs and (size := fitting_group_size(inputs, width, group)):
            sharing = 1, size
        else:
            blocks = f"block of {block}" if _is_block(block) else "block of a declared size"
            raise module.mismatch(suffix, f"one scale, or one for each row, group or {blocks}")
        return cls(f"{module.name}.{suffix}", info.view(height, width), *sharing)

    def read(self, checkpoint: Checkpoint, rows: range, groups: range, tensor: TensorInfo | None = None) -> Tensor:
        """[rows, groups] of the scales, or of a tensor that is laid out like them."""
        import torch

        from quantserve.formats.decoding import covering

        blocks = covering(rows, self.rows)
        values = checkpoint.read(tensor or self.tensor, blocks, groups)
        return values if self.rows == 1 else values[torch.arange(rows.start, rows.stop) // self.rows - blocks.start]


@dataclass(frozen=True)
class Activations:
    dtype: str  # torch's name
    group_size: int | None = None


@dataclass(frozen=True, kw_only=True)
class ScaledWeight(StoredWeight):
    checkpoint: Checkpoint
    codes: TensorInfo  # I32: packed integers; I8: integers; U8: pairs of E2M1; F8_E4M3
    bits: int
    scales: Scales
    zeros: TensorInfo | None = None  # shaped like the scales, or I32 and packed along the outputs
    column_groups: TensorInfo | None = None
    multiplier: TensorInfo | None = None  # one for the whole matrix
    divisor: TensorInfo | float | None = None
    activations: Activations | None = None

    def load(self, rows: range, columns: range) -> QuantWeight:
        from quantserve.formats import decoding
        from quantserve_kernels.weight import Codes

        self.check_rectangle(rows, columns)
        groups = self._groups(columns)
        codes, scales = self._codes(rows, columns), self._scales(rows, groups.stored)
        zeros = self._zeros(rows, groups.stored)
        rest: dict[str, Any] = {"row_scale": self._row_scale(len(rows)), "activations": self._activations()}
        if self.codes.dtype in ("I32", "I8"):
            return decoding.integer_weight(codes, self.bits, scales, zeros, groups, **rest)
        kind = Codes.E2M1 if self.codes.dtype == "U8" else Codes.E4M3
        return decoding.standard_weight(kind, self.bits, codes, scales, groups, **rest)

    def _groups(self, columns: range) -> Groups:
        from quantserve.formats.decoding import Groups

        if self.column_groups:
            index = self.checkpoint.read(self.column_groups, columns)
            if not (index == -1).all():  # a placeholder, in checkpoints that were never reordered
                return Groups.indexed(index, columns, self.scales.columns, self.scales.tensor.shape[1], self.module)
        return Groups.consecutive(columns, self.scales.columns)

    def _codes(self, rows: range, columns: range) -> Tensor:
        from quantserve.formats.decoding import corrupt, covering, read_fields, trim, unpack

        if self.codes.dtype == "I32":
            return read_fields(self.checkpoint, self.codes, self.bits, rows, columns)
        if self.codes.dtype == "U8":
            return trim(unpack(self.checkpoint.read(self.codes, rows, covering(columns, 2)), 4), columns, 2)
        codes = self.checkpoint.read(self.codes.view(*self.shape, dtype="U8"), rows, columns)
        if self.codes.dtype == "I8":
            codes += 2 ** (self.bits - 1)
            if self.bits < 8 and int(codes.max()) >> self.bits:
                raise corrupt(self.module, f"its integers do not fit the declared {self.bits} bits")
        return codes

    def _scales(self, rows: range, groups: range) -> Tensor:
        import torch

        from quantserve.formats.decoding import finite

        scales = self.scales.read(self.checkpoint, rows, groups)
        if self.scales.tensor.dtype in POWERS_OF_TWO:
            scales = scales.view(torch.float8_e8m0fnu).bfloat16()
        return finite(scales, self.scales.name)

    def _zeros(self, rows: range, groups: range) -> Tensor | None:
        """Unsigned, like the codes."""
        from quantserve.formats.decoding import corrupt, read_fields_transposed

        if self.zeros is None:
            return None
        if self.zeros.dtype == "I32":
            return read_fields_transposed(self.checkpoint, self.zeros, self.bits, groups, rows).T
        zeros = self.scales.read(self.checkpoint, rows, groups, self.zeros).float()
        if not zeros.any():
            return None
        if self.codes.dtype not in ("I32", "I8") or not zeros.equal(zeros.round().clamp(-128, 127)):
            raise corrupt(self.module, "its zero points do not suit its type")
        return zeros + 2 ** (self.bits - 1)

    def _row_scale(self, count: int) -> Tensor | None:
        import torch

        from quantserve.formats.decoding import finite

        if self.multiplier:
            factor = self._scalar(self.multiplier)
        elif self.divisor:
            factor = 1 / (
                self._scalar(self.divisor) if isinstance(self.divisor, TensorInfo) else torch.tensor(self.divisor)
            )
        else:
            return None
        return finite(factor, f"The global scale of {self.module}").repeat(count)

    def _activations(self) -> ActivationScheme | None:
        import torch

        from quantserve_kernels.weight import ActivationScheme

        if self.activations is None:
            return None
        return ActivationScheme(getattr(torch, self.activations.dtype), self.activations.group_size)

    def _scalar(self, info: TensorInfo) -> Tensor:
        return self.checkpoint.read(info).float().reshape(())


def summary(module: Module, format: str, bits: int, scales: Scales, zeros: TensorInfo | None = None) -> dict[str, Any]:
    """ScaledWeight's fields, but for the codes and what only some formats have."""
    scale_bits = max(8 * scales.tensor.itemsize, 16)  # kernels widen 8-bit scales
    group_bits = scale_bits + (8 if zeros else 0)
    common = module.summary(format, bits=widened(bits), group_size=scales.columns, group_bits=group_bits)
    return common | {"bits": bits, "scales": scales, "zeros": zeros}


def skip_input_scale(module: Module) -> None:
    """Kernels that round their inputs scale each token by itself."""
    suffix = "activation_scale" if "activation_scale" in module else "input_scale"  # the first is transformers' name
    module.claim_if_present(suffix, FLOATS, *SCALAR)


def _is_block(block: Any) -> bool:
    return isinstance(block, list) and len(block) == 2 and all(type(side) is int and side > 0 for side in block)
