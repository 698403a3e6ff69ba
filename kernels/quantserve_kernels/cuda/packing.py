"""The resident layout of a quantized weight.

A row's codes are cut into steps of 128 columns. Within a step they are ordered as the tensor cores
want their left operand: four lanes share a row, and each finds its own columns side by side. So a
thread reads 16 bytes, decodes them in its registers, and exchanges nothing with other threads.

Codes of 5 and 6 bits are cut in two: a row's step holds their low nibbles, then their high bits.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from quantserve_kernels.cuda.gpu import Gpu, ceil_div
from quantserve_kernels.cuda.rowwise import take_columns
from quantserve_kernels.ops import Declined, Packed
from quantserve_kernels.weight import ActivationScheme, Codes, QuantWeight

STEP = 128
_ROW_MULTIPLE = 16
_USUAL_SPAN = 32
_ONE_GROUP = 1 << 30
_EXPONENT_BIAS = {torch.float16: 15, torch.bfloat16: 127, Codes.E2M1: 1, Codes.E4M3: 7}


@dataclass(frozen=True)
class Form:
    """What the kernels are compiled for. The true group size is an argument, and a multiple of `span`."""

    kind: Codes | None  # None for plain 16-bit floats
    bits: int
    span: int  # columns between one look at the scales and the next
    has_zeros: bool = False
    has_offsets: bool = False

    @property
    def kind_name(self) -> str:
        if self.has_offsets:
            return "affine"
        return "unquantized" if self.kind is None else self.kind.value

    @property
    def scale_bytes(self) -> int:
        """That a row reads in one step."""
        return STEP // self.span * (4 if self.has_zeros or self.has_offsets else 2)


# A weight takes the first that suits it. At a span of 128 a bare 16-bit scale would be too small a
# load to prefetch, so that form always carries zeros.
FORMS = (
    Form(Codes.INTEGER, 4, 128, has_zeros=True),
    Form(Codes.INTEGER, 4, 32),
    Form(Codes.INTEGER, 4, 32, has_zeros=True),
    Form(Codes.INTEGER, 4, 32, has_offsets=True),
    Form(Codes.INTEGER, 4, 16),
    Form(Codes.INTEGER, 4, 16, has_offsets=True),
    Form(Codes.INTEGER, 5, 32),
    Form(Codes.INTEGER, 5, 32, has_offsets=True),
    Form(Codes.INTEGER, 6, 16),
    Form(Codes.INTEGER, 8, 32),
    Form(Codes.INTEGER, 8, 32, has_zeros=True),
    Form(Codes.INTEGER, 8, 32, has_offsets=True),
    Form(Codes.LOOKUP, 4, 32),
    Form(Codes.LOOKUP, 4, 16),
    Form(Codes.E2M1, 4, 16),
    Form(Codes.E4M3, 8, 32),
)
UNQUANTIZED = Form(None, 16, STEP)


class Layout(Packed, Protocol):
    """Ours, or a library's."""

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def source(self) -> Tensor | None: ...


@dataclass(frozen=True, eq=False)
class PackedWeight:
    shape: tuple[int, int]
    form: Form
    dtype: torch.dtype  # the 16-bit float that codes decode to
    words: Tensor  # int32 [steps, padded rows, words]; 8-bit codes lie row by row, for the vendor's kernels
    scales: Tensor  # [groups, padded rows]: int16 bits, or int32 with the negated zero or the offset on top
    group_shift: int  # a column's group is `column >> group_shift`
    row_scale: Tensor  # float32 [padded rows]
    table: tuple[int, ...]  # in eight words, the low bytes of a lookup table's 16 values, then their high bytes
    columns: int  # of the input, after `source`
    source: Tensor | None  # int32 [columns]: the input column that each one reads; -1 for zero
    activations: ActivationScheme | None  # only if the codes and `row_scale` are the whole weight
    has_fp8_blocks: bool = False  # each step has one scale, and the checkpoint's maker rounds inputs to fp8
    is_nvfp4: bool = False  # each 16 codes have an E4M3 scale
    is_head: bool = False  # whose results are float32

    @property
    def nbytes(self) -> int:
        parts = self.words, self.scales, self.row_scale, self.source
        return sum(part.nbytes for part in parts if part is not None)

    @cached_property
    def signature(self) -> str:
        """Weights that share it are equally fast by any method."""
        form, scheme = self.form, self.activations
        details = [f"{self.shape[0]}x{self.columns} {form.kind_name}/{form.bits}", str(self.dtype)]
        details += [f"groups of {1 << self.group_shift}"] if len(self.scales) > 1 else []
        details += ["zeros"] if form.has_zeros else []
        details += [f"{scheme.dtype} inputs"] if scheme else []
        details += ["fp8 inputs"] if self.has_fp8_blocks else []
        details += ["e4m3 scales"] if self.is_nvfp4 else []
        details += ["into float32"] if self.is_head else []
        return " ".join(details).replace("torch.", "")


def adjacent_pairs(gpu: Gpu) -> int:
    """How many neighbouring pairs of columns Triton gives one lane: 1 for wgmma, 2 for mma."""
    return 1 if gpu.capability == 90 else 2


def _forms_for(weight: QuantWeight) -> list[Form]:
    alike = [form for form in FORMS if (form.kind, form.bits) == (weight.kind, weight.bits)]
    alike = [form for form in alike if form.has_offsets == (weight.offsets is not None)]
    return [form for form in alike if form.has_zeros or weight.zeros is None]


def pack(gpu: Gpu, weight: QuantWeight, dtype: torch.dtype) -> PackedWeight:
    if weight.kind is Codes.INTEGER and weight.bits in (5, 6) and not _forms_for(weight):
        weight = weight.widened()
    shape, forms = weight.shape, _forms_for(weight)
    if not forms:
        raise Declined(f"there is no Triton kernel for {weight.bits}-bit {weight.kind.value} codes")
    has_e4m3_scales = weight.scales.dtype == torch.float8_e4m3fn
    weight = replace(weight, scales=weight.scales.float())  # torch has few ops for fp8 ones
    table = _table_words(weight.table, dtype) if weight.kind is Codes.LOOKUP else ()
    weight, source = weight.to(gpu.device), None
    finest = min(form.span for form in forms)
    if weight.group_size % _USUAL_SPAN == 0:  # a shorter span is slower, so only groups that are short take it
        finest = _USUAL_SPAN
    if weight.scales.shape[1] > 1 and (weight.group_index is not None or weight.group_size % finest):
        weight, source = weight.regular(finest)
    one_group = weight.scales.shape[1] == 1
    group = _ONE_GROUP if one_group else weight.group_size & -weight.group_size  # the power of two in it
    form = next(form for form in forms if group % form.span == 0)

    rows, columns = _padded(*weight.shape)
    scales, row_scale = _affine_bits(weight) if form.has_offsets else _scale_bits(weight, form, dtype)
    groups = torch.arange(0, columns, group, device=gpu.device) // (_ONE_GROUP if one_group else weight.group_size)
    scales = scales.index_select(1, groups.clamp(max=scales.shape[1] - 1))
    codes = F.pad(weight.codes, (0, columns - weight.shape[1], 0, rows - shape[0]))
    plain = one_group and weight.zeros is None and weight.offsets is None and source is None and weight.bits == 8
    takes_fp8 = weight.activations is not None and weight.activations.dtype == torch.float8_e4m3fn
    return PackedWeight(
        shape=shape,
        form=form,
        dtype=dtype,
        words=_words(codes, form, adjacent_pairs(gpu)),
        scales=F.pad(scales.t(), (0, rows - shape[0])).contiguous(),
        group_shift=group.bit_length() - 1,
        row_scale=F.pad(row_scale, (0, rows - shape[0])),
        table=table,
        columns=weight.shape[1],
        source=None if source is None else source.int(),
        activations=weight.activations if plain else None,
        has_fp8_blocks=form.kind is Codes.E4M3 and takes_fp8 and not one_group and group >= STEP,
        is_nvfp4=form.kind is Codes.E2M1 and has_e4m3_scales and group == 16,
    )


def pack_unquantized(gpu: Gpu, weight: Tensor, dtype: torch.dtype) -> PackedWeight:
    """Floats, cut into the same steps as codes. Only experts need this: cuBLAS takes a lone matrix as it is."""
    outputs, inputs = weight.shape
    rows, columns = _padded(outputs, inputs)
    padded = F.pad(weight.to(gpu.device, dtype), (0, columns - inputs, 0, rows - outputs))
    return PackedWeight(
        shape=(outputs, inputs),
        form=UNQUANTIZED,
        dtype=dtype,
        words=padded.reshape(rows, -1, STEP).transpose(0, 1),
        scales=gpu.empty(1, rows, dtype=torch.int16),  # never read
        group_shift=_ONE_GROUP.bit_length() - 1,
        row_scale=torch.ones(rows, dtype=torch.float32, device=gpu.device),
        table=(),
        columns=inputs,
        source=None,
        activations=None,
    )


def kernel_input(gpu: Gpu, x: Tensor, weight: Layout) -> Tensor:
    """x in the weight's column order and type, aligned for 16-byte loads. Usually that is x itself."""
    if weight.source is None:
        return aligned_input(gpu, x, weight.dtype)
    return _copied(gpu, x, weight.source, weight.dtype)


def aligned_input(gpu: Gpu, x: Tensor, dtype: torch.dtype) -> Tensor:
    aligned = all(n % 16 == 0 for n in (x.shape[1], x.stride(0), x.storage_offset()))
    return x if aligned and x.dtype == dtype else _copied(gpu, x, None, dtype)


def _copied(gpu: Gpu, x: Tensor, source: Tensor | None, dtype: torch.dtype) -> Tensor:
    columns = x.shape[1] if source is None else source.shape[0]
    moved = gpu.empty(x.shape[0], ceil_div(columns, 16) * 16, dtype=dtype)
    take_columns(gpu, x, source, moved)
    return moved


def _padded(rows: int, columns: int) -> tuple[int, int]:
    return ceil_div(rows, _ROW_MULTIPLE) * _ROW_MULTIPLE, ceil_div(columns, STEP) * STEP


def _words(codes: Tensor, form: Form, adjacent: int) -> Tensor:
    if form.bits in (5, 6):
        return _two_planes(codes, form, adjacent)
    rows = len(codes)
    by_lane = codes.view(rows, -1, STEP // (8 * adjacent), 4, 2 * adjacent).transpose(2, 3)
    by_word = by_lane.reshape(rows, -1, 16 // form.bits, 2)
    if form.kind is not Codes.LOOKUP:  # a pair's codes go 16 bits apart, so that one mask takes both
        by_word = by_word.transpose(2, 3)
    fields = by_word.reshape(rows, -1, STEP)
    if form.bits == 4:
        return (fields[..., ::2] | fields[..., 1::2] << 4).transpose(0, 1).contiguous().view(torch.int32)
    if form.kind is Codes.INTEGER:
        fields = fields ^ 0x80  # two's complement
    return fields.contiguous().view(torch.int32).transpose(0, 1)


def _two_planes(codes: Tensor, form: Form, adjacent: int) -> Tensor:
    """High bits are laid out as nibbles too, and then neighbouring words share one: each nibble has room."""
    nibbles, high_bits = replace(form, bits=4), form.bits - 4
    sharing = _words(codes >> 4, nibbles, adjacent).unflatten(2, (-1, 4 // high_bits))
    high = torch.zeros_like(sharing[..., 0])
    for place, word in enumerate(sharing.unbind(3)):
        high |= word << place * high_bits
    return torch.cat([_words(codes & 15, nibbles, adjacent), high], 2)


def _table_words(table: Tensor, dtype: torch.dtype) -> tuple[int, ...]:
    planes = table.to(dtype).view(torch.uint8).view(16, 2).t().contiguous()
    return tuple(planes.view(torch.int32).flatten().tolist())


def _scale_bits(weight: QuantWeight, form: Form, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each row's magnitude moves to its float32 scale, so that what is left fits a 16-bit float."""
    scales = weight.scales.float()
    if scales.shape[1] == 1:
        magnitude, scales = scales[:, 0], torch.ones_like(scales)
    else:
        magnitude = _row_magnitude(scales)
        scales = scales / magnitude[:, None]
    scales = scales * 2.0 ** exponent_shift(form, dtype)
    bits = scales.to(dtype).view(torch.int16)
    if form.has_zeros:
        zeros = torch.zeros_like(scales) if weight.zeros is None else weight.zeros.float()
        bits = _paired(scales, -(zeros + _decoding_excess(form.bits, dtype)), dtype)
    return bits, magnitude if weight.row_scale is None else magnitude * weight.row_scale


def exponent_shift(form: Form, dtype: torch.dtype) -> int:
    """The kernel moves a short float's bits without re-biasing its exponent, so its scale holds this power of two."""
    return _EXPONENT_BIAS[dtype] - _EXPONENT_BIAS[form.kind] if form.kind in (Codes.E2M1, Codes.E4M3) else 0


def _affine_bits(weight: QuantWeight) -> tuple[Tensor, Tensor]:
    """As `_scale_bits`, but always in float16: a scaled code and its offset may cancel, and bfloat16 is too coarse."""
    assert weight.offsets is not None
    scales, offsets = weight.scales.float(), weight.offsets.float()
    magnitude = _row_magnitude(scales.abs().maximum(offsets.abs()))
    bits = _paired(scales / magnitude[:, None], offsets / magnitude[:, None], torch.float16)
    return bits, magnitude if weight.row_scale is None else magnitude * weight.row_scale


def _row_magnitude(values: Tensor) -> Tensor:
    """The power of two above each row's largest."""
    exponent = values.abs().amax(1).clamp(min=1e-30).view(torch.int32) & 0x7F800000
    return 2 * exponent.view(torch.float32)


def _paired(low: Tensor, high: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.stack([low.to(dtype), high.to(dtype)], -1).view(torch.int32)[..., 0]


def _decoding_excess(bits: int, dtype: torch.dtype) -> int:
    """By how much `decode._integers` overshoots a code's value."""
    if dtype == torch.float16:
        return 1024 + 2 ** (bits - 1)
    return 128 + 8 if bits == 4 else 0
