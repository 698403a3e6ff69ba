"""Which of a folder's or a repository's GGUF files are the model. It goes by their names alone."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

from quantserve.errors import CheckpointError

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_MAX_PARTS = 2000
_MOST_LISTED = 40
# In lower case. Unsloth's `UD-Q4_K_M` is another recipe than `Q4_K_M`.
_QUANTIZATION = re.compile(
    r"(?<![a-z0-9])(ud-)?([it]?q\d(_[a-z0-9]{1,3})+|b?fp?16|fp?32|mxfp4(_moe)?|nvfp4)(?![a-z0-9])"
)
_COMPANION = re.compile(r".*mmproj|(mtp|eagle3|dflash|dspark)-")  # a vision tower, or a head for speculation


def is_gguf(path: str) -> bool:
    return path.lower().endswith(".gguf")


def is_choice(text: str) -> bool:
    """Whether it reads as a tag: a file's name, or something with a quantization in it."""
    return is_gguf(text) or bool(_quantization(text))


def parts_of(path: str) -> list[str]:
    """Every file of the model that this one is all or a part of, present or not."""
    part = _PART.fullmatch(path)
    if part is None or not 1 <= int(part[2]) <= int(part[3]) <= _MAX_PARTS:
        return [path]
    stem, _, count, suffix = part.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def find_models(paths: Iterable[str]) -> list[str]:
    """The first file of each model. A split set beside a whole file of its name is that model again."""
    firsts = {parts_of(path)[0] for path in paths if is_gguf(path) and _is_model(path)}
    return sorted(path for path in firsts if _merged_name(path) not in firsts)


def choose_model(paths: list[str], tag: str | None, place: str) -> list[str]:
    """The files of the one model that a tag names. `place` is what the user typed before the tag."""
    if tag in paths and is_gguf(tag):
        return parts_of(tag)
    models = find_models(paths)
    matches = models if tag is None else _matching(models, tag.lower())
    if len(matches) == 1:
        return parts_of(matches[0])
    if not models:
        message = f"{place} has no GGUF model, so :{tag} names nothing. Leave it out, or name a repository of GGUFs."
        raise CheckpointError.of("model_not_found", message)
    tags = _tags(models)
    offered = [tags[model] for model in matches or models]
    listed = ", ".join(offered[:_MOST_LISTED]) + (" and more" if len(offered) > _MOST_LISTED else "")
    example = "Q4_K_M" if "Q4_K_M" in offered else offered[0]
    remedy = f"Name one, as in {place}:{example}. The choices are {listed}."
    if not matches:
        raise CheckpointError.of("model_not_found", f"{place} has no GGUF file for {tag!r:.200}. {remedy}")
    which = "" if tag is None else f" for {tag}"
    raise CheckpointError.of("ambiguous_files", f"{place} holds {len(matches)} GGUF models{which}. {remedy}")


def _merged_name(path: str) -> str | None:
    """None unless the path is a part's."""
    part = _PART.fullmatch(path)
    return part[1] + part[4] if part else None


def _is_model(path: str) -> bool:
    steps = path.lower().split("/")
    if any(not step or step.startswith(".") for step in steps):  # hidden, or outside the folder
        return False
    name = steps[-1]
    if _COMPANION.match(name):
        return False
    return "imatrix" not in name or bool(_quantization(path))  # a model's name may say that one was used


def _matching(models: list[str], tag: str) -> list[str]:
    """By the file's name, or else by its quantization, or else by a longer ending such as `i1-Q4_K_M`."""
    name = _stem(tag)
    return (
        [model for model in models if _stem(model.lower()) == name]
        or [model for model in models if _quantization(model) == tag]
        or [model for model in models if _ends_with(model, name)]
    )


def _ends_with(model: str, ending: str) -> bool:
    is_whole_words = re.search(rf"[-_./]{re.escape(ending)}$", _stem(model.lower())) is not None
    return is_whole_words and _quantization(model) in ending


def _stem(path: str) -> str:
    part = _PART.fullmatch(path)
    return part[1] if part else path.removesuffix(".gguf")


def _quantization(path: str) -> str:
    """The last that the path names, in lower case, or an empty string."""
    found = [match[0] for match in _QUANTIZATION.finditer(_stem(path.lower()))]
    return found[-1] if found else ""


def _tags(models: list[str]) -> dict[str, str]:
    """For each model, a tag that names no other."""
    quantizations = [_quantization(model) for model in models]
    counts = Counter(quantizations)
    return {
        model: quantization.upper() if quantization and counts[quantization] == 1 else model
        for model, quantization in zip(models, quantizations, strict=True)
    }
