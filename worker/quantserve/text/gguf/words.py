"""How each byte-level tokenizer cuts text into words. A GGUF stores only a name for that, in `tokenizer.ggml.pre`.

Each entry follows the original tokenizer, where llama.cpp approximates its pattern or leaves out its normalizer.
"""

from __future__ import annotations

from dataclasses import dataclass

from quantserve.text import kimi, tekken
from quantserve.text.byte_level import words_pattern


@dataclass(frozen=True, kw_only=True)
class Words:
    patterns: tuple[str, ...]  # each cuts further what the one before it left
    nfc: bool = False
    whole_words_first: bool = False  # a word that is a token is taken without merging, as in tiktoken
    merges_by_rank: bool = False  # the original has ranks alone, and the file may have no merges
    adds_bos: bool = False  # where the file does not say


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CL100K = words_pattern(digits=3)
_O200K = "|".join(
    [
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        _SPACES,
    ]
)
_QWEN35 = "|".join([_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES])
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK_V3 = "|".join(
    [
        r"[!-/:-@\[-`{-~][A-Za-z]+",
        r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r" ?[\p{P}\p{S}]+[\r\n]*",
        _SPACES,
    ]
)

_LLAMA3 = Words(patterns=(_CL100K,), whole_words_first=True, adds_bos=True)
_QWEN2 = Words(patterns=(words_pattern(digits=1),), nfc=True)
_STARCODER = Words(patterns=(r"\p{N}", _GPT2))

BY_NAME = {
    "dbrx": Words(patterns=(_CL100K,)),
    "deepseek-r1-qwen": _QWEN2,
    "deepseek-v3": Words(patterns=(r"\p{N}{1,3}", _HAN_AND_KANA, _DEEPSEEK_V3)),
    "glm4": Words(patterns=(_CL100K,), whole_words_first=True),
    "gpt-2": Words(patterns=(_GPT2,)),
    "gpt-4o": Words(patterns=(_O200K,), whole_words_first=True),
    "kimi-k2": Words(patterns=(kimi.PATTERN,), whole_words_first=True, merges_by_rank=True),
    "llama-bpe": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama3": _LLAMA3,
    "minimax-m2": Words(patterns=(_O200K,), nfc=True),
    "pixtral": _LLAMA3,  # Tekken's vocabulary under this name is given Tekken's pattern, as in a tokenizer.json
    "qwen2": _QWEN2,
    "qwen35": Words(patterns=(_QWEN35,), nfc=True),
    "refact": _STARCODER,
    "smaug-bpe": Words(patterns=(_CL100K,)),
    "smollm": _STARCODER,
    "starcoder": _STARCODER,
    "tekken": Words(patterns=(tekken.PATTERN,), whole_words_first=True, adds_bos=True),
}
