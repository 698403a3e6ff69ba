"""Finds the tensors in a file that `torch.save` wrote: a zip of one pickle and uncompressed storages."""

from __future__ import annotations

import io
import struct
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from quantserve.checkpoint.files import DOWNLOAD_AGAIN, Files
from quantserve.checkpoint.header import refuse_lfs_pointer
from quantserve.checkpoint.pickle_data import NotWeights, PickledTensor, read_pickle
from quantserve.checkpoint.tensors import Strided, TensorInfo
from quantserve.errors import CheckpointError

_MAX_READ = 32 << 20  # the directory or the pickle of some 200,000 tensors
_OLD_MAGIC = bytes.fromhex("6cfc9c46f9206aa85019")  # opens the format that torch wrote before 1.6
_STATE_KEYS = ("model", "state_dict", "model_state_dict", "module")  # where trainers put the weights
_ENTRY_HEADER = struct.Struct("<4s22xHH")  # signature, and the lengths of the name and the padding


def read_torch_zip(files: Files, file: str) -> dict[str, TensorInfo]:
    if not files.has(file):
        raise CheckpointError.of("missing_file", f"The weight file {file} is missing. {DOWNLOAD_AGAIN}")
    reader = _Reader(files, file)
    start = reader.read(64)
    refuse_lfs_pointer(file, start)
    if start.startswith(b"\x80") and _OLD_MAGIC in start:
        message = f"{file} is in torch's format from before 1.6, which is not read. Save the model as safetensors."
        raise CheckpointError.of("unsupported_format", message)
    try:
        return _read_tensors(reader)
    except NotWeights as error:
        message = (
            f"{file} holds {error}, not only weights. It could run code, and is refused. Save them as safetensors."
        )
        raise CheckpointError.of("unsafe_pickle", message) from None
    except (ValueError, NotImplementedError, zipfile.BadZipFile, struct.error) as error:
        message = f"{file} is truncated, or is not a PyTorch archive: {error}. {DOWNLOAD_AGAIN}"
        raise CheckpointError.of("corrupt_file", message) from None


def _read_tensors(reader: _Reader) -> dict[str, TensorInfo]:
    with zipfile.ZipFile(reader) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}

    def locate(name: str) -> range:
        entry = entries.get(name)
        if entry is None or entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"its entry {name!r:.60} is missing or compressed")
        signature, *lengths = _ENTRY_HEADER.unpack(reader.read_at(entry.header_offset, _ENTRY_HEADER.size))
        start = entry.header_offset + _ENTRY_HEADER.size + sum(lengths)
        if signature != b"PK\3\4" or start + entry.file_size > reader.size:
            raise ValueError(f"its entry {name!r:.60} is damaged")
        return range(start, start + entry.file_size)

    def contents(name: str) -> bytes:
        span = locate(name)
        return reader.read_at(span.start, len(span))

    if "byteorder" in entries and contents("byteorder") != b"little":
        raise ValueError("it is not little-endian")
    state = read_pickle(contents("data.pkl"))
    if not isinstance(state, dict):
        raise ValueError("it holds no state_dict")
    state = next((state[key] for key in _STATE_KEYS if isinstance(state.get(key), dict)), state)
    tensors = {name: value for name, value in state.items() if isinstance(value, PickledTensor)}
    if not all(isinstance(name, str) and name.isprintable() for name in tensors):
        raise ValueError("a tensor's name is not text")
    with ThreadPoolExecutor(8) as pool:
        spans = pool.map(locate, [f"data/{tensor.storage}" for tensor in tensors.values()])
        return {name: _info(name, tensors[name], reader.file, span) for name, span in zip(tensors, spans, strict=True)}


def _info(name: str, tensor: PickledTensor, file: str, storage: range) -> TensorInfo:
    info = TensorInfo(tensor.dtype, tensor.shape, file, 0)
    layout = Strided(tensor.shape, tensor.strides)
    offset = storage.start + tensor.first * info.itemsize
    if info.numel and not info.numel <= layout.extent <= (storage.stop - offset) // info.itemsize:
        raise ValueError(f"{name} does not fit its storage")
    return replace(info, offset=offset, strided=None if layout.is_row_major or not info.numel else layout)


class _Reader(io.RawIOBase):
    """One of `Files` as the seekable object that zipfile wants."""

    def __init__(self, files: Files, file: str) -> None:
        self.files, self.file = files, file
        self.size = files.size(file) or 0
        self.position = 0

    def read_at(self, offset: int, length: int) -> bytes:
        if length > _MAX_READ or not 0 <= offset <= self.size:
            raise ValueError("its directory is damaged")
        return self.files.read(self.file, offset, min(length, self.size - offset))

    def read(self, size: Any = -1) -> bytes:
        data = self.read_at(self.position, size if size >= 0 else self.size - self.position)
        self.position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def tell(self) -> int:
        return self.position
