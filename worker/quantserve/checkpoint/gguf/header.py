"""The header of one GGUF file: its keys and its table of tensors. Nothing in it is trusted."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from quantserve.checkpoint.files import DOWNLOAD_AGAIN, Files
from quantserve.checkpoint.gguf.cursor import Cursor, truncated
from quantserve.checkpoint.gguf.types import BLOCK_TYPES_BY_ID, REMOVED_TYPES, USE_ANOTHER_TYPE, BlockType
from quantserve.checkpoint.header import refuse_lfs_pointer
from quantserve.errors import CheckpointError

MAGIC = b"GGUF"
_OLDER_MAGICS = (b"lmgg", b"fmgg", b"tjgg")  # GGML, GGMF and GGJT
_VERSIONS = (2, 3)  # laid out alike
_DEFAULT_ALIGNMENT = 32
_MAX_ENTRIES = 65_536  # keys, and tensors
_MAX_NAME_BYTES = 1024
_MAX_DIMENSIONS = 4
# llama-quantize copies paths and names into these keys in the system's encoding, and cuts them at 127 bytes.
_NOTES = ("general.", "quantize.")


@dataclass(frozen=True)
class GgufTensor:
    name: str
    shape: tuple[int, ...]  # in weights, outermost first: [N, K], or [E, N, K] for experts
    type: BlockType
    file: str
    offset: int  # from the start of the file

    @property
    def row_bytes(self) -> int:
        return self.type.row_bytes(self.shape[-1])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True, repr=False)
class GgufHeader:
    keys: Mapping[str, Any]  # int, float, bool or str, or a list of one of them
    tensors: Mapping[str, GgufTensor]


def read_gguf_header(files: Files, file: str) -> GgufHeader:
    size = files.size(file)
    if size is None:
        raise CheckpointError.of("missing_file", f"The weight file {file} is missing. {DOWNLOAD_AGAIN}")
    cursor = Cursor(files, file, size)
    try:
        _read_version(cursor, file)
        tensor_count = _read_count(cursor, "tensors")
        keys = _read_keys(cursor, _read_count(cursor, "keys"))
        table = [_read_tensor(cursor, file) for _ in range(tensor_count)]
        tensors = _placed(table, cursor.position, _alignment(keys))
    except UnicodeDecodeError:
        raise corrupt(file, "one of its strings is not UTF-8") from None
    except ValueError as error:
        raise corrupt(file, str(error)) from None
    end = max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0)
    if end > size:
        raise truncated(file, size, end)
    return GgufHeader(keys, tensors)


def corrupt(file: str, why: str) -> CheckpointError:
    return CheckpointError.of("corrupt_file", f"{file} is not a valid GGUF file: {why}. {DOWNLOAD_AGAIN}")


def _read_version(cursor: Cursor, file: str) -> None:
    start = cursor.peek(64)
    refuse_lfs_pointer(file, start)
    if start.startswith(_OLDER_MAGICS):
        raise _unsupported(file, "is in GGML's format from before GGUF")
    if not MAGIC.startswith(start[:4]):
        raise ValueError(f"it begins with {start[:8]!r}, not with GGUF")
    _, version = cursor.numbers("I", 2)
    if version in _VERSIONS:
        return
    if int.from_bytes(start[4:8], "big") in _VERSIONS:
        raise _unsupported(file, "is big-endian, and only little-endian files are read")
    raise _unsupported(file, f"has version {version} of GGUF, and only versions 2 and 3 are read")


def _unsupported(file: str, what: str) -> CheckpointError:
    message = f"{file} {what}. Use another file, or convert the model again with llama.cpp's convert_hf_to_gguf.py."
    return CheckpointError.of("unsupported_format", message)


def _read_count(cursor: Cursor, what: str) -> int:
    count = cursor.uint64()
    if count > _MAX_ENTRIES:
        raise ValueError(f"it claims {count:,} {what}")
    return count


def _read_name(cursor: Cursor) -> str:
    name = cursor.string(_MAX_NAME_BYTES)
    if not name or not name.isprintable():
        raise ValueError(f"{name!r:.80} is not the name of a key or a tensor")
    return name


def _read_keys(cursor: Cursor, count: int) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for _ in range(count):
        name = _read_name(cursor)
        if name in keys:
            raise ValueError(f"it has the key {name} twice")
        keys[name] = cursor.value(is_note=name.startswith(_NOTES))
    return keys


def _read_tensor(cursor: Cursor, file: str) -> GgufTensor:
    """Its offset still counts from the start of the data."""
    name = _read_name(cursor)
    rank = cursor.uint32()
    if rank > _MAX_DIMENSIONS:
        raise ValueError(f"{name} claims {rank:,} dimensions")
    shape = cursor.numbers("Q", rank)[::-1] or (1,)
    if 0 in shape:
        raise ValueError(f"{name} has the empty shape {list(shape)}")
    block_type = _block_type(cursor.uint32(), name, file)
    if shape[-1] % block_type.block_size:
        raise ValueError(f"{name} has rows of {shape[-1]:,} weights, which are not whole blocks of {block_type}")
    return GgufTensor(name, shape, block_type, file, cursor.uint64())


def _block_type(type_id: int, name: str, file: str) -> BlockType:
    if type_id in BLOCK_TYPES_BY_ID:
        return BLOCK_TYPES_BY_ID[type_id]
    if type_id in REMOVED_TYPES:
        what = f"{REMOVED_TYPES[type_id]}, which llama.cpp has dropped"
    else:
        what = f"the unknown type {type_id}, perhaps of a fork such as ik_llama.cpp"
    raise CheckpointError.of("unsupported_format", f"{file} stores {name} as {what}. {USE_ANOTHER_TYPE}")


def _alignment(keys: Mapping[str, Any]) -> int:
    alignment = keys.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise ValueError(f"general.alignment is {alignment!r:.40}, which is not a power of two")
    return alignment


def _placed(table: list[GgufTensor], table_end: int, alignment: int) -> dict[str, GgufTensor]:
    """As in llama.cpp, each tensor must follow the last. So a wrong type, shape or offset rarely goes unseen."""
    data_start = _round_up(table_end, alignment)
    tensors: dict[str, GgufTensor] = {}
    expected = 0
    for tensor in table:
        if tensor.name in tensors:
            raise ValueError(f"it has the tensor {tensor.name} twice")
        if tensor.offset != expected:
            raise ValueError(f"{tensor.name} is at offset {tensor.offset:,}, but its place is at {expected:,}")
        tensors[tensor.name] = replace(tensor, offset=data_start + tensor.offset)
        expected += _round_up(tensor.nbytes, alignment)
    return tensors


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
