"""Byte-level vocabularies spell each byte as a printable character."""

from __future__ import annotations

from tokenizers import Regex, pre_tokenizers

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_MOVED = sorted(set(range(256)) - set(_PRINTABLE))
_TO_CHARACTER = {byte: 256 + index for index, byte in enumerate(_MOVED)}
_TO_BYTE = {character: byte for byte, character in _TO_CHARACTER.items()}


def words_pattern(digits: int) -> str:
    """How Llama 3 and Qwen cut text before merging. They differ only in the most digits of a word."""
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{{1,{digits}}}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def split_words(digits: int) -> pre_tokenizers.PreTokenizer:
    return split_by(words_pattern(digits))


def split_by(*patterns: str) -> pre_tokenizers.PreTokenizer:
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*splits, to_bytes])


def spell(raw: bytes) -> str:
    return raw.decode("latin-1").translate(_TO_CHARACTER)


def unspell(token: str) -> bytes:
    try:
        return token.translate(_TO_BYTE).encode("latin-1")
    except UnicodeEncodeError:
        return token.encode()
