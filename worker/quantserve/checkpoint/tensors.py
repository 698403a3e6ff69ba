"""Where a tensor lies in a file, and reading a rectangle of it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from quantserve.checkpoint.files import Files
from quantserve.checkpoint.gguf.types import BLOCK_TYPES, BlockType
from quantserve.checkpoint.rearranged import Order, Values

if TYPE_CHECKING:
    from torch import Tensor

# By safetensors' name: bytes an element, and torch's name.
DTYPES = {
    "BOOL": (1, "bool"),
    "U8": (1, "uint8"),
    "I8": (1, "int8"),
    "F8_E4M3": (1, "float8_e4m3fn"),
    "F8_E4M3FNUZ": (1, "float8_e4m3fnuz"),
    "F8_E5M2": (1, "float8_e5m2"),
    "F8_E8M0": (1, "float8_e8m0fnu"),
    "U16": (2, "uint16"),
    "I16": (2, "int16"),
    "F16": (2, "float16"),
    "BF16": (2, "bfloat16"),
    "U32": (4, "uint32"),
    "I32": (4, "int32"),
    "F32": (4, "float32"),
    "U64": (8, "uint64"),
    "I64": (8, "int64"),
    "F64": (8, "float64"),
}
FLOATS = ("BF16", "F16", "F32")

_BUFFER_BYTES = 4 << 20
_GAP_WORTH_A_SEEK = 8 << 10


@dataclass(frozen=True)
class Strided:
    """Where the elements of a view lie, such as one that a PyTorch file was saved with. It counts in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def extent(self) -> int:
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def is_row_major(self) -> bool:
        return all(size == 1 or self.strides[i] == math.prod(self.shape[i + 1 :]) for i, size in enumerate(self.shape))


@dataclass(frozen=True)
class TensorInfo:
    dtype: str  # a key of DTYPES, or the name of one of GGUF's block types
    shape: tuple[int, ...]
    file: str
    offset: int  # from the start of the file
    strided: Strided | None = None
    row_order: Order | None = None  # reading undoes these three
    column_order: Order | None = None
    values: Values | None = None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype][0]

    @property
    def block_type(self) -> BlockType | None:
        """Such a tensor's shape counts weights, and its bytes are read through a view as U8."""
        return None if self.dtype in DTYPES else BLOCK_TYPES[self.dtype]

    @property
    def nbytes(self) -> int:
        if self.block_type:
            return self.block_type.row_bytes(self.numel)
        return self.numel * self.itemsize

    def view(self, *shape: int, dtype: str | None = None) -> TensorInfo:
        """The same bytes under another shape or type."""
        return replace(self, shape=shape, dtype=dtype or self.dtype)

    def entry(self, index: int) -> TensorInfo:
        """`tensor[index]`."""
        if self.strided is None:
            return replace(self, shape=self.shape[1:], offset=self.offset + index * self.nbytes // self.shape[0])
        layout = Strided(self.strided.shape[1:], self.strided.strides[1:])
        offset = self.offset + index * self.strided.strides[0] * self.itemsize
        return replace(self, shape=self.shape[1:], offset=offset, strided=layout)

    def transposed(self) -> TensorInfo:
        layout = self._layout
        return replace(self, shape=self.shape[::-1], strided=Strided(layout.shape[::-1], layout.strides[::-1]))

    def every_other(self, first: int) -> TensorInfo:
        """`tensor[first::2]`, of a tensor with an even number of rows."""
        shape = (self.shape[0] // 2, *self.shape[1:])
        row_stride, *strides = self._layout.strides
        offset = self.offset + first * row_stride * self.itemsize
        return replace(self, shape=shape, offset=offset, strided=Strided(shape, (2 * row_stride, *strides)))

    @property
    def _layout(self) -> Strided:
        row_major = tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        return self.strided or Strided(self.shape, row_major)

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


def read_tensor(files: Files, info: TensorInfo, rows: range | None, columns: range | None) -> Tensor:
    """Slices of the first two dimensions. Files are read, not mapped, so that only the result stays in memory."""
    import numpy as np
    import torch

    rows = _range_of(info, 0, rows)
    columns = _range_of(info, 1, columns)
    if info.row_order or info.column_order or info.values:
        return _read_rearranged(files, info, rows, columns)
    if info.strided:
        return _read_strided(files, info, info.strided, rows, columns)
    width = len(_range_of(info, 1, None))
    cell = math.prod(info.shape[2:]) * info.itemsize
    stride = width * cell
    start = columns.start * cell
    stop = columns.stop * cell
    shape = (len(rows), len(columns), *info.shape[2:])[: len(info.shape)]
    dtype = getattr(torch, DTYPES[info.dtype][1])
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    out = np.empty((len(rows), stop - start), np.uint8)  # unlike torch, numpy asks for huge pages, which fault less
    result = torch.from_numpy(out).view(dtype).view(shape)
    first = info.offset + rows.start * stride
    with files.open(info.file) as read_into:
        if len(columns) == width:
            read_into(first, out.data.cast("B"))
        elif stride - (stop - start) >= _GAP_WORTH_A_SEEK:
            for index, row in enumerate(out):
                read_into(first + index * stride + start, row.data)
        else:
            step = min(len(rows), max(1, _BUFFER_BYTES // stride))
            buffer = torch.empty(step, stride, dtype=torch.uint8, device="cpu").numpy()
            for index in range(0, len(rows), step):
                whole_rows = buffer[: len(rows) - index]
                read_into(first + index * stride, whole_rows.data.cast("B"))
                out[index : index + step] = whole_rows[:, start:stop]
    return result


def check_range(span: range, size: int) -> None:
    if span.step != 1 or not 0 <= span.start <= span.stop <= size:
        raise IndexError(f"{span} is not a run of consecutive indices below {size}")


def _range_of(info: TensorInfo, dimension: int, span: range | None) -> range:
    """None stands for the whole dimension. One that the tensor lacks counts as a single element."""
    if dimension >= len(info.shape):
        if span is not None:
            raise IndexError(f"{info} has no dimension {dimension} to take {span} of")
        return range(1)
    if span is None:
        return range(info.shape[dimension])
    check_range(span, info.shape[dimension])
    return span


def _read_strided(files: Files, info: TensorInfo, layout: Strided, rows: range, columns: range) -> Tensor:
    if rows and layout.shape[:1] == info.shape[:1] != ():  # then what lies outside these rows need not be read
        offset = info.offset + rows.start * layout.strides[0] * info.itemsize
        info = replace(info, shape=(len(rows), *info.shape[1:]), offset=offset)
        layout = replace(layout, shape=(len(rows), *layout.shape[1:]))
        rows = range(len(rows))
    flat = read_tensor(files, replace(info, shape=(layout.extent,), strided=None), None, None)
    whole = flat.as_strided(layout.shape, layout.strides).reshape(info.shape)
    slices = slice(rows.start, rows.stop), slice(columns.start, columns.stop)
    return whole[slices[: whole.ndim]].contiguous()


def _read_rearranged(files: Files, info: TensorInfo, rows: range, columns: range) -> Tensor:
    if info.values:
        return info.values.undo(_read_rearranged(files, replace(info, values=None), rows, columns))
    if info.row_order:
        plain = replace(info, row_order=None)
        return info.row_order.read(rows, lambda run: _read_rearranged(files, plain, run, columns), 0)
    if info.column_order:
        plain = replace(info, column_order=None)
        return info.column_order.read(columns, lambda run: read_tensor(files, plain, rows, run), 1)
    return read_tensor(files, info, rows, columns if len(info.shape) > 1 else None)
