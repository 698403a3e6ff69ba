"""Mistral's `tekken.json`, for checkpoints that have no tokenizer.json."""

from __future__ import annotations

import base64
from pathlib import Path

import tokenizers
from tokenizers import pre_tokenizers

from quantserve.checkpoint.header import refuse_lfs_pointer
from quantserve.text.byte_level import spell, split_by, split_words
from quantserve.text.files import read_settings
from quantserve.text.ranks import ranked_tokenizer

FILE = "tekken.json"
ROLES = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}

_MOST_SPECIAL = 100_000  # Mistral has 1,000
# Files up to version 7 may leave their special tokens unsaid.
_EARLY_VERSIONS = ("v3", "v7")
_EARLY_SPECIAL = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] "
    "[IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = (
    f"{_LEAD}{_UPPER}*{_LOWER}+",
    f"{_LEAD}{_UPPER}+{_LOWER}*",
    r"\p{N}",
    r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)
PATTERN = "|".join(_WORDS)


def is_tekken_tokenizer(folder: Path) -> bool:
    return (folder / FILE).is_file() and not (folder / "tokenizer.json").is_file()


def convert_tekken(path: Path) -> tokenizers.Tokenizer:
    with path.open("rb") as file:
        refuse_lfs_pointer(path.name, file.read(64))
    saved = read_settings(path)
    config = saved["config"]
    if saved.get("special_tokens") is None and config["version"] in _EARLY_VERSIONS:
        named = dict(enumerate(_EARLY_SPECIAL.split()))
    else:
        named = {entry["rank"]: entry["token_str"] for entry in saved["special_tokens"]}
    special_count = config["default_num_special_tokens"]
    ordinary_count = config["default_vocab_size"] - special_count  # the file has more than the model was trained with
    if not (0 < special_count <= _MOST_SPECIAL and 0 < ordinary_count <= len(saved["vocab"])):
        raise ValueError(f"the sizes in {FILE}'s config do not fit its {len(saved['vocab'])} tokens")
    special = [named.get(index, f"<SPECIAL_{index}>") for index in range(special_count)]
    tokens = [base64.b64decode(entry["token_bytes"]) for entry in saved["vocab"][:ordinary_count]]
    return ranked_tokenizer(tokens, split_by(config["pattern"]), special)


def mend_tekken_words(tokenizer: tokenizers.Tokenizer) -> None:
    """The tokenizer.json of Mistral Small 3 and its copies has Llama 3's pattern, which was the converter's default."""
    is_tekken = tokenizer.id_to_token(3) == "[INST]" and tokenizer.id_to_token(1000) == spell(b"\0")
    if is_tekken and _pattern(tokenizer.pre_tokenizer) == _pattern(split_words(digits=3)):
        tokenizer.pre_tokenizer = split_by(PATTERN)


def _pattern(words: pre_tokenizers.PreTokenizer | None) -> bytes | None:
    if isinstance(words, pre_tokenizers.Sequence):
        return words[0].__getstate__()
    return None
