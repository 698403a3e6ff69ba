"""A tokenizer kept as `vocab.json` and `merges.txt`, where only its class says how text is cut into words."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from quantserve.errors import CheckpointError
from quantserve.text.byte_level import split_words
from quantserve.text.files import read_settings

_FAMILIES = ("GPT2Tokenizer", "Qwen2Tokenizer")


def has_merges(folder: Path) -> bool:
    return (folder / "vocab.json").is_file() and (folder / "merges.txt").is_file()


def convert_merges(folder: Path, settings: Mapping[str, Any]) -> tokenizers.Tokenizer:
    family = str(settings.get("tokenizer_class")).removesuffix("Fast")
    if family not in _FAMILIES or settings.get("add_bos_token"):
        raise CheckpointError.of(
            "unsupported_tokenizer",
            f"{folder} has no tokenizer.json, and its tokenizer_config.json does not describe a plain "
            f"{' or '.join(_FAMILIES)}. Name a repository that has this model's tokenizer.json with --tokenizer.",
        )
    lines = (folder / "merges.txt").read_text("utf-8-sig").split("\n")
    halves = (line.partition(" ") for line in lines if line and not line.startswith("#version"))
    merges = [(left, right) for left, _, right in halves]
    tokenizer = tokenizers.Tokenizer(models.BPE(read_settings(folder / "vocab.json"), merges))
    if family == "Qwen2Tokenizer":
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), split_words(digits=1)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
