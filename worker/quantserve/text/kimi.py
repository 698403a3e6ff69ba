"""Kimi's `tiktoken.model`. How text is cut into words is written only in its tokenizer's code, which is never run."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from quantserve.checkpoint.files import DOWNLOAD_AGAIN
from quantserve.errors import CheckpointError
from quantserve.text.byte_level import split_by
from quantserve.text.ranks import ranked_tokenizer, read_ranks

FILE = "tiktoken.model"

_CLASS = "TikTokenTokenizer"
_SPECIAL_TOKENS = 256

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = (
    r"\p{Han}+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)
PATTERN = "|".join(_WORDS)


def is_kimi_tokenizer(folder: Path, settings: Mapping[str, Any]) -> bool:
    """Kimi's code ignores a tokenizer.json beside it, to which converters give Llama 3's way of cutting words."""
    return settings.get("tokenizer_class") == _CLASS and (folder / FILE).is_file()


def convert_kimi(folder: Path, settings: Mapping[str, Any]) -> tokenizers.Tokenizer:
    tokens = read_ranks(folder / FILE)
    if tokens is None:
        message = f"{folder / FILE} is not a list of tokens and their ranks. {DOWNLOAD_AGAIN}"
        raise CheckpointError.of("invalid_tokenizer", message)
    listed = {int(index): entry for index, entry in settings.get("added_tokens_decoder", {}).items()}
    special_ids = range(len(tokens), len(tokens) + _SPECIAL_TOKENS)
    if not listed or any(index not in special_ids for index in listed):
        message = (
            f"added_tokens_decoder in tokenizer_config.json must name special tokens among the {_SPECIAL_TOKENS} ids "
            f"that follow the {len(tokens)} tokens of {FILE}. One of the two files is damaged. {DOWNLOAD_AGAIN}"
        )
        raise CheckpointError.of("invalid_tokenizer", message)

    tokenizer = ranked_tokenizer(tokens, split_by(PATTERN))
    added = []
    for index in special_ids:  # the list has gaps, and ids are given out in turn
        entry = listed.get(index, {"content": f"<|reserved_token_{index}|>"})
        added.append(tokenizers.AddedToken(entry["content"], special=entry.get("special", True), normalized=False))
    tokenizer.add_tokens(added)
    return tokenizer


def unknown_ranks(folder: Path) -> CheckpointError:
    return CheckpointError.of(
        "unsupported_tokenizer",
        f"{folder / FILE} does not say how text is cut into words, and tokenizer_config.json does not name Kimi's "
        f"{_CLASS}. Name a repository that has this model's tokenizer.json with --tokenizer.",
    )
