"""Builds the tokenizer that a GGUF's vocabulary was taken from."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from quantserve.text.byte_level import split_by
from quantserve.text.gguf.generation import end_ids
from quantserve.text.gguf.keys import TextKeys, TokenType
from quantserve.text.gguf.words import BY_NAME, Words
from quantserve.text.ranks import merges_by_rank
from quantserve.text.sentencepiece import SPACE, add_ends, merges_by_score, piece_tokenizer, set_spacing
from quantserve.text.tekken import mend_tekken_words
from quantserve.text.tokenizer import Tokenizer, load_tokenizer, reading_tokenizer
from quantserve.text.tools import MARKUP

_PHI3_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")


def load_gguf_tokenizer(keys: TextKeys) -> Tokenizer | None:
    if not keys.has_tokenizer:
        return None
    kind = keys.text("model")
    with reading_tokenizer(keys.file):
        if kind == "gpt2":
            words = _words(keys)
            inner = _byte_level(keys, words)
            adds_bos = keys.flag("add_bos_token", words.adds_bos)
        elif kind == "llama":
            inner = _sentencepiece(keys)
            adds_bos = keys.flag("add_bos_token", True)
        elif kind == "gemma4":
            inner = piece_tokenizer(_vocabulary(keys), _merges(keys), keys.roles.get("unk_token"))
            set_spacing(inner, has_space=False, after_marks=False)
            adds_bos = False  # `needs_bos` adds it, unless the text has its own
        else:
            raise keys.unsupported(f"is of the kind {kind!r:.40}, and only gpt2, llama and gemma4 are read")
        if adds_bos and "bos_token" not in keys.roles:
            raise keys.unsupported("begins every text with a BOS, but does not say which token that is")
        inner.add_tokens(_added_tokens(keys))
        add_ends(inner, {"add_bos_token": adds_bos, "add_eos_token": keys.flag("add_eos_token", False)}, keys.roles)
        unused = {index for index, token_type in enumerate(keys.types) if token_type == TokenType.UNUSED}
        return Tokenizer(inner, keys.roles, needs_bos=_is_gemma(keys), unused=unused)


def load_separate_tokenizer(folder: Path, keys: TextKeys) -> Tokenizer | None:
    """A tokenizer.json may come alone, and then the GGUF says what its tokenizer_config.json would."""
    defaults = dict(keys.roles)
    if _is_gemma(keys):
        defaults["tokenizer_class"] = "GemmaTokenizer"
    return load_tokenizer(folder, defaults)


def find_difference(tokenizer: Tokenizer, keys: TextKeys) -> str | None:
    """Of the ordinary tokens, the first that a separate tokenizer spells otherwise than the GGUF."""
    for index, name in enumerate(keys.tokens):
        if keys.types[index] == TokenType.NORMAL and (other := tokenizer.token_name(index)) != name:
            return f"token {index} is {other!r:.40} there and {name!r:.40} in {keys.file}"
    return None


def _is_gemma(keys: TextKeys) -> bool:
    return keys.architecture.startswith("gemma")


def _words(keys: TextKeys) -> Words:
    name = keys.text("pre")
    if name in (None, "default"):
        raise keys.unsupported("does not say how it cuts text into words (tokenizer.ggml.pre)")
    if name not in BY_NAME:
        raise keys.unsupported(f"cuts text into words by the unknown rule {name!r:.40} (tokenizer.ggml.pre)")
    if name == "refact" and keys.architecture.startswith("granite"):  # it has that vocabulary, but not its rule
        return BY_NAME["gpt-2"]
    return BY_NAME[name]


def _byte_level(keys: TextKeys, words: Words) -> tokenizers.Tokenizer:
    merges = merges_by_rank(_ordinary(keys)) if words.merges_by_rank else _merges(keys)
    inner = tokenizers.Tokenizer(models.BPE(_vocabulary(keys), merges, ignore_merges=words.whole_words_first))
    if words.nfc:
        inner.normalizer = normalizers.NFC()
    inner.pre_tokenizer = split_by(*words.patterns)
    inner.decoder = decoders.ByteLevel()
    mend_tekken_words(inner)
    return inner


def _sentencepiece(keys: TextKeys) -> tokenizers.Tokenizer:
    all_scores = keys.per_token("scores", float, int)
    scores = {name: all_scores[index] for name, index in _ordinary(keys).items()} if all_scores else {}
    if len(set(scores.values())) < 2:  # as the converter leaves them for a model without a tokenizer.model
        raise keys.unsupported("is SentencePiece's, but has lost the scores that decide its merges")
    inner = piece_tokenizer(_vocabulary(keys), merges_by_score(scores), keys.roles.get("unk_token"))
    has_space = keys.flag("add_space_prefix", True)
    set_spacing(inner, has_space=has_space, after_marks=True)
    if has_space:
        # A text always gains a space, as in SentencePiece. The file does not say whether text after a mark does, and
        # templates of both kinds come out right if it gains one only when it has none.
        inner.normalizer = normalizers.Replace(" ", SPACE)
        before_the_text = pre_tokenizers.Metaspace(" ", prepend_scheme="first", split=False)
        inner.pre_tokenizer = pre_tokenizers.Sequence([before_the_text, inner.pre_tokenizer])
    return inner


def _is_phi3(keys: TextKeys) -> bool:
    """Phi-4 has the same architecture, and a byte-level tokenizer."""
    return keys.architecture == "phi3" and keys.text("model") == "llama"


def _vocabulary(keys: TextKeys) -> dict[str, int]:
    """Added tokens are in it too, since only so do they keep their ids."""
    vocabulary = {name: index for index, name in enumerate(keys.tokens)}
    if not vocabulary:
        raise keys.invalid("it has no tokens")
    if len(vocabulary) < len(keys.tokens):
        [(name, _)] = Counter(keys.tokens).most_common(1)
        raise keys.invalid(f"it has the token {name!r:.40} twice")
    return vocabulary


def _ordinary(keys: TextKeys) -> dict[str, int]:
    return {name: index for index, name in enumerate(keys.tokens) if keys.types[index] == TokenType.NORMAL}


def _merges(keys: TextKeys) -> list[tuple[str, str]]:
    lines = keys.array("merges", str)
    if not lines:
        raise keys.unsupported("has no merges")
    halves = (line.partition(" ") for line in lines)
    return [(left, right) for left, _, right in halves]


def _added_tokens(keys: TextKeys) -> list[tokenizers.AddedToken]:
    special = {*keys.roles.values(), *(keys.tokens[index] for index in end_ids(keys))}
    if keys.text("model") == "gemma4":  # the converter unflags these for the sake of llama.cpp's parser
        special |= MARKUP & {name for name in keys.tokens if "|" in name}
    added = []
    for name, token_type in zip(keys.tokens, keys.types, strict=True):
        is_special = token_type in (TokenType.CONTROL, TokenType.UNKNOWN) or name in special
        if is_special or token_type == TokenType.USER_DEFINED:
            eats_space = _is_phi3(keys) and name not in _PHI3_KEEPS_SPACE_AFTER
            added.append(tokenizers.AddedToken(name, special=is_special, normalized=False, rstrip=eats_space))
    return added
