"""The header of one safetensors file. Nothing in it is trusted."""

from __future__ import annotations

import json
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeGuard

from quantserve.checkpoint.files import DOWNLOAD_AGAIN, MAX_JSON_BYTES, Files
from quantserve.checkpoint.tensors import DTYPES, TensorInfo
from quantserve.errors import CheckpointError

_FIRST_READ = 64 << 10  # holds most headers, so that a file on the hub costs one request
_MAX_DIMENSIONS = 8


def read_header(files: Files, file: str) -> dict[str, TensorInfo]:
    size = files.size(file)
    if size is None:
        raise CheckpointError.of("missing_file", f"The weight file {file} is missing. {DOWNLOAD_AGAIN}")
    start = files.read(file, 0, min(size, _FIRST_READ))
    refuse_lfs_pointer(file, start)
    length = int.from_bytes(start[:8], "little")
    if length > MAX_JSON_BYTES:
        raise _corrupt(file, f"it claims a header of {length:,} bytes")
    data_start = 8 + length
    if data_start > size:
        raise _truncated(file, size, data_start)
    text = start[8:data_start] + files.read(file, len(start), max(0, data_start - len(start)))
    try:
        entries = json.loads(text.decode(), object_pairs_hook=_without_repeats)
        if not isinstance(entries, dict):
            raise ValueError("its header is not a JSON object")
        entries.pop("__metadata__", None)
        tensors = {name: _tensor(name, entry, file, data_start) for name, entry in entries.items()}
    except (ValueError, RecursionError) as error:
        raise _corrupt(file, str(error)) from None

    spans = sorted((info.offset, info.offset + info.nbytes, name) for name, info in tensors.items() if info.nbytes)
    for (_, end, name), (following_start, _, following) in pairwise(spans):
        if following_start < end:
            raise _corrupt(file, f"{name} and {following} overlap")
    if spans and spans[-1][1] > size:
        raise _truncated(file, size, spans[-1][1])
    return tensors


def refuse_lfs_pointer(file: str, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError.of(
            "lfs_pointer", f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull`."
        )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"its header lists {key!r} twice")
        result[key] = value
    return result


def _tensor(name: str, entry: Any, file: str, data_start: int) -> TensorInfo:
    if not name.isprintable() or not isinstance(entry, dict):
        raise ValueError(f"{name!r} is not a tensor")
    dtype, shape, offsets = entry.get("dtype"), entry.get("shape"), entry.get("data_offsets")
    if not isinstance(dtype, str) or dtype not in DTYPES:
        raise ValueError(f"{name} has the unsupported type {dtype!r:.40}")
    if not (are_sizes(shape) and are_sizes(offsets) and len(offsets) == 2):
        raise ValueError(f"{name} has an invalid shape or invalid offsets")
    info = TensorInfo(dtype, tuple(shape), file, data_start + offsets[0])
    if info.nbytes != offsets[1] - offsets[0]:
        raise ValueError(f"{name} is {info}, which is not the {offsets[1] - offsets[0]:,} bytes between its offsets")
    return info


def are_sizes(values: Any) -> TypeGuard[Sequence[int]]:
    return (
        isinstance(values, list | tuple)
        and len(values) <= _MAX_DIMENSIONS
        and all(type(value) is int and 0 <= value < 1 << 60 for value in values)
    )


def _corrupt(file: str, why: str) -> CheckpointError:
    return CheckpointError.of("corrupt_file", f"{file} is not a valid safetensors file: {why}. {DOWNLOAD_AGAIN}")


def _truncated(file: str, size: int, needed: int) -> CheckpointError:
    message = f"{file} is truncated: it has {size:,} bytes and its header needs {needed:,}. {DOWNLOAD_AGAIN}"
    return CheckpointError.of("truncated_file", message)
