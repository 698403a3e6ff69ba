"""Typed reading of the keys under `tokenizer.`. A file may hold a value of any type under any key."""

from __future__ import annotations

import re
from collections.abc import Mapping
from enum import IntEnum
from functools import cached_property
from typing import Any

from quantserve.errors import CheckpointError

NAME_ANOTHER = "Name the original model's repository or folder with --tokenizer."
# The converter keeps one of a model's end tokens, so the others are known by their names.
END_NAMES = {
    *("<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"),  # Llama 3, Granite
    *("<|endoftext|>", "<|im_end|>"),  # Qwen and other ChatML models
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma
    *("<|return|>", "<|call|>"),  # gpt-oss
    *("[EOS]", "[EOT]"),  # Kimi
    "<|end|>",  # Phi
    "<｜end▁of▁sentence｜>",  # noqa: RUF001  (DeepSeek)
    "[e~[",  # MiniMax
}

_PREFIX = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_NO_TOKENIZER = (None, "none", "no_vocab")
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_MARK = re.compile(r"<.+>|\[.+\]")
# The converter types these as words if tokenizer_config.json does not list them, as in many files of Gemma 3.
_NEVER_WORDS = {*END_NAMES, "<start_of_turn>"}


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class TextKeys:
    """Its methods take a key's name without `tokenizer.ggml.`."""

    def __init__(self, file: str, keys: Mapping[str, Any]) -> None:
        self.file = file  # as the user typed it
        self.all = keys

    @property
    def architecture(self) -> str:
        return str(self.all.get("general.architecture"))

    @property
    def has_tokenizer(self) -> bool:
        return self.text("model") not in _NO_TOKENIZER

    @cached_property
    def tokens(self) -> list[str]:
        return [name or _padding(index) for index, name in enumerate(self.array("tokens", str))]

    @cached_property
    def types(self) -> list[int]:
        """Of each token. Older converters call the rows that pad the embedding user-defined, or unknown."""
        types = self.per_token("token_type", int) or [TokenType.NORMAL] * len(self.tokens)
        for index, name in enumerate(self.tokens):
            if name.startswith("[PAD") and name == _padding(index):
                types[index] = TokenType.UNUSED
            elif name in _NEVER_WORDS and types[index] == TokenType.NORMAL:
                types[index] = TokenType.CONTROL
        return types

    @cached_property
    def roles(self) -> dict[str, str]:
        """Such as {"bos_token": "<s>"}."""
        ids = {role: self.mark_id(f"{name}_token_id") for role, name in _ROLES.items()}
        return {role: self.tokens[index] for role, index in ids.items() if index is not None}

    @property
    def templates(self) -> dict[str, str]:
        """The chat templates that are used, by name."""
        found = {"default": self._one(_TEMPLATE, str), "tool_use": self._one(f"{_TEMPLATE}.tool_use", str)}
        return {name: source.removeprefix("\ufeff") for name, source in found.items() if source}

    def text(self, name: str) -> str | None:
        return self._one(_PREFIX + name, str)

    def flag(self, name: str, default: bool) -> bool:
        value = self._one(_PREFIX + name, bool)
        return default if value is None else value

    def mark_id(self, name: str) -> int | None:
        """None for a word's id too. A converter falls back on config.json, whose ids may be another vocabulary's."""
        index = self._one(_PREFIX + name, int)
        if index is None or not 0 <= index < len(self.tokens):
            return None
        if self.types[index] in (TokenType.UNUSED, TokenType.BYTE):
            return None
        if self.types[index] == TokenType.NORMAL and not _MARK.fullmatch(self.tokens[index]):
            return None
        return index

    def array(self, name: str, *kinds: type) -> list[Any]:
        """A copy, and empty if the key is absent. All of a GGUF array's elements have one type."""
        values = self.all.get(_PREFIX + name, [])
        if not isinstance(values, list) or (values and type(values[0]) not in kinds):
            raise self.invalid(f"{_PREFIX}{name} is not an array of {kinds[0].__name__}")
        return list(values)

    def per_token(self, name: str, *kinds: type) -> list[Any]:
        values = self.array(name, *kinds)
        if values and len(values) != len(self.tokens):
            raise self.invalid(f"{_PREFIX}{name} has {len(values):,} values for {len(self.tokens):,} tokens")
        return values

    def invalid(self, why: str) -> CheckpointError:
        message = f"The tokenizer in {self.file} is damaged: {why}. Download the file again, or use another."
        return CheckpointError.of("invalid_tokenizer", message)

    def unsupported(self, what: str) -> CheckpointError:
        return CheckpointError.of("unsupported_tokenizer", f"The tokenizer in {self.file} {what}. {NAME_ANOTHER}")

    def _one(self, key: str, kind: type) -> Any:
        value = self.all.get(key)
        if value is not None and type(value) is not kind:
            raise self.invalid(f"{key} is {value!r:.40}, which is no {kind.__name__}")
        return value


def _padding(index: int) -> str:
    return f"[PAD{index}]"
