"""Which files hold the weights, and whether they hold what the index says."""

from __future__ import annotations

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import PurePosixPath
from typing import NamedTuple

from quantserve.checkpoint.files import DOWNLOAD_AGAIN, Files, is_source_fault
from quantserve.checkpoint.header import read_header
from quantserve.checkpoint.names import check_gathered, plain_names
from quantserve.checkpoint.no_model import no_weights
from quantserve.checkpoint.tensors import TensorInfo
from quantserve.checkpoint.torch_zip import read_torch_zip
from quantserve.errors import CheckpointError, Problem

META_WEIGHTS = "consolidated.00.pth"
MISTRAL_WEIGHTS = "consolidated"
SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_PICKLE = "pytorch_model.bin"
_PICKLE_INDEX = "pytorch_model.bin.index.json"
_SHARD = re.compile(r"(.*)-(\d{1,6})-of-(\d{1,6})(\.safetensors|\.bin)")
_MTP_HEAD = re.compile(r"(model[-_.])?mtp\.safetensors")  # quantizers drop the head, and it is put back beside them
_NO_WEIGHTS = ("adapter_", ".", "optimizer", "scheduler", "openvino", "ggml")
_MAX_SHARDS = 2000


def weight_files(files: Files) -> list[str]:
    """The files that a load needs, present or not. As in transformers, safetensors come before pickles."""
    index = _read_index(files)
    if index:
        return sorted(set(index.values()))
    names = files.names()
    if files.has(SINGLE_FILE):
        return [SINGLE_FILE, *filter(_MTP_HEAD.fullmatch, names)]
    if META_WEIGHTS in names:
        return [name for name in names if re.fullmatch(r"consolidated\.\d+\.pth", name)]
    candidates = _candidates(_without_second_copy(names), ".safetensors")
    if not _has_safetensors(names):
        candidates = _pickles(names) or candidates
    if series := _series(candidates):
        return series
    if len(candidates) > 1:  # older GPTQ files have names such as gptq_model-4bit-128g
        candidates = [name for name in candidates if "model" in name] or candidates
    if len(candidates) == 1:
        return candidates
    if candidates:
        message = f"Cannot tell which of {some_of(candidates)} is the model. Move the others away, or add {_INDEX}."
        raise CheckpointError.of("ambiguous_files", message)
    raise no_weights(files)


def _candidates(names: list[str], *suffixes: str) -> list[str]:
    return [name for name in names if name.endswith(suffixes) and not name.startswith(_NO_WEIGHTS)]


def _without_second_copy(names: list[str]) -> list[str]:
    """Mistral publishes a model twice: for transformers, and in its own layout."""
    if not _has_safetensors(names):
        return names
    return [name for name in names if not name.startswith(MISTRAL_WEIGHTS)]


def _has_safetensors(names: list[str]) -> bool:
    """Of the model by name. Others may be a value head, or Mistral's second copy in its own layout."""
    return any("model" in name and not _MTP_HEAD.fullmatch(name) for name in _candidates(names, ".safetensors"))


def _pickles(names: list[str]) -> list[str]:
    """Trainers pickle much besides the weights."""
    if _PICKLE in names:
        return [_PICKLE]
    return [name for name in _candidates(names, ".bin", ".pt") if "model" in name and not name.endswith("_states.pt")]


def _series(names: list[str]) -> list[str]:
    """All the shards that these are some of, if they are of one series."""
    shards = list(filter(None, map(_SHARD.fullmatch, names)))
    series = {(shard[1], shard[3], shard[4]) for shard in shards}
    if len(series) != 1:
        return []
    stem, total, suffix = series.pop()
    if int(total) > _MAX_SHARDS:
        return []
    digits = min(len(shard[2]) for shard in shards)  # Kimi's numbers are not padded
    first = min(1, *(int(shard[2]) for shard in shards))  # gpt-oss's begin at 0
    return [f"{stem}-{number:0{digits}}-of-{total}{suffix}" for number in range(first, int(total) + 1)]


class Contents(NamedTuple):
    tensors: dict[str, TensorInfo]  # of every sound file, by their plain names
    problems: list[Problem]
    warnings: list[Problem]
    unreadable: frozenset[str]  # listed in the index and not found; `problems` says why


def read_tensors(files: Files) -> Contents:
    index, wanted = _read_index(files), weight_files(files)
    with ThreadPoolExecutor(8) as pool:
        headers = dict(zip(wanted, pool.map(partial(_header_or_error, files), wanted), strict=True))
    tensors: dict[str, TensorInfo] = {}
    problems = _check_other_shards(files, wanted)
    for file, header in headers.items():
        if isinstance(header, CheckpointError):
            problems += header.problems
            continue
        if repeated := [name for name in header if name in tensors and name not in index]:
            message = f"{file} repeats {some_of(repeated)} from {tensors[repeated[0]].file}. Remove the stale file."
            problems.append(Problem("duplicate_tensor", message))
        tensors |= {name: info for name, info in header.items() if name not in tensors or index.get(name) == file}
    check_gathered(tensors)

    absent = [name for name, file in index.items() if name not in tensors and isinstance(headers[file], dict)]
    if absent and not problems and tensors.keys() - index.keys():  # the files were written anew under their old names
        index = {}
    elif absent:
        message = f"The index lists {some_of(absent)}, which no weight file holds. {DOWNLOAD_AGAIN}"
        problems.append(Problem("missing_tensor", message))
    warnings = []
    if not index and (stale := _find_index(files)):
        message = f"{stale} is left over from other weights, and is ignored. Reading {some_of(wanted, 2)}."
        warnings.append(Problem("stale_index", message))

    plain = plain_names(tensors.keys() | index.keys())
    return Contents(
        tensors={plain[name]: info for name, info in tensors.items() if name in plain},
        problems=problems,
        warnings=warnings,
        unreadable=frozenset(plain[name] for name in index.keys() - tensors.keys() if name in plain),
    )


def read_weight_file(files: Files, file: str) -> dict[str, TensorInfo]:
    return read_torch_zip(files, file) if file.endswith((".bin", ".pt")) else read_header(files, file)


def _header_or_error(files: Files, file: str) -> dict[str, TensorInfo] | CheckpointError:
    try:
        return read_weight_file(files, file)
    except CheckpointError as error:
        if is_source_fault(error):
            raise
        return error


def _check_other_shards(files: Files, wanted: list[str]) -> list[Problem]:
    """Where files are missing, the cause may be that the index belongs to an earlier save."""
    if all(map(files.has, wanted)):
        return []
    others = sorted(set(files.names()) - set(wanted))
    found = _series(_candidates(others, ".safetensors"))
    if not any(map(files.has, wanted)):
        found = found or _pickles(others)
    if not found or not (index := index_file(files)):
        return []
    message = f"{index} does not list {some_of(found)}. If the model is there, remove the index and its files."
    return [Problem("invalid_index", message)]


def some_of(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def index_file(files: Files) -> str | None:
    """The index that the weights are found by, if any."""
    return _find_index(files) if _read_index(files) else None


def _find_index(files: Files) -> str | None:
    names = files.names()
    if _INDEX in names:
        return _INDEX
    if files.has(SINGLE_FILE):
        return None
    indexes = [name for name in _without_second_copy(names) if name.endswith(".safetensors.index.json")]
    if len(indexes) == 1:
        return indexes[0]
    if _PICKLE_INDEX in names and _PICKLE not in names and not _has_safetensors(names):
        return _PICKLE_INDEX
    return None


def _read_index(files: Files) -> dict[str, str]:
    """Tensor name -> file. Empty without an index, or with one that is left over from other weights."""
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
    if not any(map(files.may_exist, set(index.values()))) and _has_safetensors(files.names()):
        return {}
    return index
