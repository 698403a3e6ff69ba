"""Which files hold the weights, and whether they hold what the index says."""

from __future__ import annotations

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath
from typing import NamedTuple

from quantserve.checkpoint.files import DOWNLOAD_AGAIN, Files
from quantserve.checkpoint.header import read_header
from quantserve.checkpoint.tensors import TensorInfo
from quantserve.errors import CheckpointError, Problem

META_WEIGHTS = "consolidated.00.pth"
SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"(.*)-(\d{1,5})-of-(\d{1,5})\.safetensors")
_MTP_HEAD = re.compile(r"(model[-_.])?mtp\.safetensors")  # quantizers drop the head, and it is put back beside them
_MAX_SHARDS = 2000


def weight_files(files: Files) -> list[str]:
    """The files that a load needs, present or not."""
    index = _read_index(files)
    if index:
        return sorted(set(index.values()))
    names = files.names()
    if files.has(SINGLE_FILE):
        return [SINGLE_FILE, *filter(_MTP_HEAD.fullmatch, names)]
    if META_WEIGHTS in names:
        return [name for name in names if re.fullmatch(r"consolidated\.\d+\.pth", name)]
    candidates = [name for name in names if name.endswith(".safetensors") and not name.startswith(("adapter_", "."))]
    series = {(match[1], len(match[2]), match[3]) for match in map(_SHARD.fullmatch, candidates) if match}
    if len(series) == 1:
        stem, digits, total = series.pop()
        if 0 < int(total) <= _MAX_SHARDS:
            return [f"{stem}-{number:0{digits}}-of-{total}.safetensors" for number in range(1, int(total) + 1)]
    if len(candidates) > 1:  # older GPTQ files have names such as gptq_model-4bit-128g
        candidates = [name for name in candidates if "model" in name] or candidates
    if len(candidates) == 1:
        return candidates
    raise _no_weights(names, candidates)


class Contents(NamedTuple):
    tensors: dict[str, TensorInfo]  # of every sound file
    problems: list[Problem]
    unreadable: frozenset[str]  # listed in the index and not found; `problems` says why


def read_tensors(files: Files) -> Contents:
    def header_or_error(file: str) -> dict[str, TensorInfo] | CheckpointError:
        try:
            return read_header(files, file)
        except CheckpointError as error:
            if error.problems[0].code.startswith("hub_"):  # no fault of this file's
                raise
            return error

    index, wanted = _read_index(files), weight_files(files)
    with ThreadPoolExecutor(8) as pool:
        headers = dict(zip(wanted, pool.map(header_or_error, wanted), strict=True))
    tensors: dict[str, TensorInfo] = {}
    problems: list[Problem] = []
    for file, header in headers.items():
        if isinstance(header, CheckpointError):
            problems += header.problems
            continue
        if repeated := [name for name in header if name in tensors and name not in index]:
            message = f"{file} repeats {some_of(repeated)} from {tensors[repeated[0]].file}. Remove the stale file."
            problems.append(Problem("duplicate_tensor", message))
        tensors |= {name: info for name, info in header.items() if name not in tensors or index.get(name) == file}
    if absent := [name for name, file in index.items() if name not in tensors and isinstance(headers[file], dict)]:
        message = f"The index lists {some_of(absent)}, which no weight file holds. {DOWNLOAD_AGAIN}"
        problems.append(Problem("missing_tensor", message))
    return Contents(tensors, problems, frozenset(index.keys() - tensors.keys()))


def some_of(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def index_file(files: Files) -> str | None:
    """The index that the weights are found by, if any."""
    return _find_index(files) if _read_index(files) else None


def _find_index(files: Files) -> str | None:
    names = [name for name in files.names() if name.endswith(".safetensors.index.json")]
    if _INDEX in names:
        return _INDEX
    return names[0] if len(names) == 1 and not files.has(SINGLE_FILE) else None


def _read_index(files: Files) -> dict[str, str]:
    """Tensor name -> file. Empty without an index, or with one that leaves out model.safetensors."""
    name = _find_index(files)
    if name is None:
        return {}
    index = (files.read_json(name) or {}).get("weight_map")
    if not (isinstance(index, dict) and index and all(isinstance(file, str) for file in index.values())):
        raise CheckpointError.of("invalid_index", f"{name} has no weight_map of tensors to files. {DOWNLOAD_AGAIN}")
    listed = set(index.values())
    for file in sorted(listed):
        path = PurePosixPath(file)
        if path.is_absolute() or ".." in path.parts or "\\" in file or not file.isprintable() or len(file) > 255:
            message = f"{name} points to {file!r:.200}, outside the model's folder. Use a checkpoint that you trust."
            raise CheckpointError.of("unsafe_path", message)
    if len(listed) > _MAX_SHARDS:
        raise CheckpointError.of("invalid_index", f"{name} lists {len(listed):,} files. {DOWNLOAD_AGAIN}")
    index = {tensor: str(PurePosixPath(file)) for tensor, file in index.items()}
    if files.has(SINGLE_FILE) and SINGLE_FILE not in index.values():  # transformers, too, reads the single file then
        return {}
    return index


def _no_weights(names: list[str], candidates: list[str]) -> CheckpointError:
    if candidates:
        message = f"Cannot tell which of {some_of(candidates)} is the model. Name it {SINGLE_FILE}, or add {_INDEX}."
        return CheckpointError.of("ambiguous_files", message)
    if "adapter_config.json" in names:
        message = "This is a LoRA adapter, not a model. Merge it into its base model, and serve the result."
        return CheckpointError.of("unsupported_format", message)
    for name in names:
        if name.lower().endswith((".gguf", ".bin", ".pt", ".pth", ".ckpt")) and name != "training_args.bin":
            return unsupported_file(name)
    return CheckpointError.of("missing_file", f"There is no {SINGLE_FILE} or {_INDEX}. {DOWNLOAD_AGAIN}")


def unsupported_file(name: str) -> CheckpointError:
    if name.lower().endswith(".gguf"):
        why = "GGUF, which is not supported. Use the model's safetensors checkpoint, with --quantization if need be"
    else:
        why = "a PyTorch pickle, which can run code and is never opened. Convert the model to safetensors"
    return CheckpointError.of("unsupported_format", f"{name} is {why}.")
