"""One model's header, from a single GGUF file or from all the parts of a split set."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from quantserve.checkpoint.files import DOWNLOAD_AGAIN, Files
from quantserve.checkpoint.gguf.header import GgufHeader, GgufTensor, read_gguf_header
from quantserve.checkpoint.shards import some_of
from quantserve.errors import CheckpointError

_OTHER_THINGS = {  # by general.type
    "mmproj": "a vision or audio tower (mmproj). Name the language model's file",
    "adapter": "an adapter. Merge it into its base model with llama-export-lora, and name the result",
    "imatrix": "an importance matrix, which is an input of llama-quantize. Name a model's file",
}
_PARTS_AT_ONCE = 8


def read_model_header(files: Files, parts: list[str]) -> GgufHeader:
    """The keys are the first part's."""
    if missing := [part for part in parts if not files.has(part)]:
        message = f"The GGUF model lacks {some_of(missing, 3)}. Download all of its {len(parts)} parts to one folder."
        raise CheckpointError.of("missing_file", message)
    first = read_gguf_header(files, parts[0])
    _check_is_model(first, parts[0])
    _check_place(first, parts, 0)
    total = first.keys.get("split.tensors.count", len(first.tensors))
    tensors = dict(first.tensors)
    with ThreadPoolExecutor(_PARTS_AT_ONCE) as pool:
        for table in pool.map(partial(_read_later_part, files, parts, total), range(1, len(parts))):
            for name, tensor in table.items():
                if name in tensors:
                    raise _mismatched(f"{tensor.file} repeats {name} from {tensors[name].file}")
                tensors[name] = tensor
    if len(tensors) != total:
        raise _mismatched(f"{parts[0]} counts {total!r:.40} tensors in all parts, but they hold {len(tensors)}")
    return GgufHeader(first.keys, tensors)


def _read_later_part(files: Files, parts: list[str], total: int, index: int) -> dict[str, GgufTensor]:
    header = read_gguf_header(files, parts[index])
    _check_place(header, parts, index)
    if header.keys.get("split.tensors.count", total) != total:
        raise _mismatched(f"{parts[index]} and {parts[0]} disagree on the number of tensors")
    return dict(header.tensors)


def _check_is_model(header: GgufHeader, file: str) -> None:
    kind = header.keys.get("general.type", "model")
    if header.keys.get("general.architecture") == "clip":  # older towers have no type
        kind = "mmproj"
    if what := _OTHER_THINGS.get(str(kind)):
        raise CheckpointError.of("unsupported_format", f"{file} is not a language model but {what}.")


def _check_place(header: GgufHeader, parts: list[str], index: int) -> None:
    number = header.keys.get("split.no", 0)
    count = header.keys.get("split.count") or 1  # merging a set leaves 0
    if (number, count) == (index, len(parts)):
        return
    if type(number) is not int or type(count) is not int:
        raise _mismatched(f"split.no or split.count in {parts[index]} is not an integer")
    message = (
        f"{parts[index]} is part {number + 1} of {count} by its header, but part {index + 1} of {len(parts)} by its "
        "name. Give the files the names that they were published with, such as NAME-00001-of-00002.gguf."
    )
    raise CheckpointError.of("mismatched_parts", message)


def _mismatched(why: str) -> CheckpointError:
    return CheckpointError.of("mismatched_parts", f"The GGUF files are not one model's parts: {why}. {DOWNLOAD_AGAIN}")
