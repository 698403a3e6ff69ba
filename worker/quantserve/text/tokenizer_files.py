"""Which of a folder's files is the tokenizer, and what its configs add to that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from quantserve.checkpoint.header import refuse_lfs_pointer
from quantserve.text import kimi, tekken
from quantserve.text.files import read_settings
from quantserve.text.merges import convert_merges, has_merges
from quantserve.text.sentencepiece import add_ends, convert_sentencepiece, is_sentencepiece
from quantserve.text.spacing import with_llamas_spacing

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer_files(folder: Path) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """The tokenizer and its settings."""
    settings = _read_settings(folder)
    own_roles: dict[str, str] = {}  # of a file that leaves it to the settings to put BOS and EOS around a text
    if kimi.is_kimi_tokenizer(folder, settings):
        inner = kimi.convert_kimi(folder, settings)
    elif (folder / "tokenizer.json").is_file():
        inner = _read_tokenizer_json(folder, settings)
    elif tekken.is_tekken_tokenizer(folder):
        inner, own_roles = tekken.convert_tekken(folder / tekken.FILE), tekken.ROLES
    elif is_sentencepiece(folder / "tokenizer.model"):
        inner, own_roles = convert_sentencepiece(folder / "tokenizer.model", settings)
    elif has_merges(folder):
        inner = convert_merges(folder, settings)
    else:
        raise kimi.unknown_ranks(folder)
    settings = own_roles | settings
    _add_special_tokens(inner, folder, settings)
    if own_roles:
        add_ends(inner, settings, find_roles(settings))
    return inner, settings


def find_roles(settings: Mapping[str, Any]) -> dict[str, str]:
    """Such as {"bos_token": "<s>"}."""
    extra = _extra_tokens(settings)
    named = {**settings, **extra} if isinstance(extra, dict) else settings
    return {
        role: _content(token)
        for role, token in named.items()
        if role.endswith("_token") and isinstance(token, str | dict)
    }


def _read_tokenizer_json(folder: Path, settings: Mapping[str, Any]) -> tokenizers.Tokenizer:
    saved = (folder / "tokenizer.json").read_text("utf-8-sig")
    refuse_lfs_pointer("tokenizer.json", saved[:64].encode())
    # Phi-3 names Llama's class, but transformers knows it by the model's type, and keeps its file's spacing.
    if read_settings(folder / "config.json").get("model_type") != "phi3":
        saved = with_llamas_spacing(saved, settings)
    inner = tokenizers.Tokenizer.from_str(saved)
    tekken.mend_tekken_words(inner)
    return inner


def _add_special_tokens(inner: tokenizers.Tokenizer, folder: Path, settings: Mapping[str, Any]) -> None:
    extra = _extra_tokens(settings)
    special = [*find_roles(settings).values(), *map(_content, extra.values() if isinstance(extra, dict) else extra)]
    _add_listed_tokens(inner, folder, settings, special)
    added = {token.content for token in inner.get_added_tokens_decoder().values()}
    inner.add_special_tokens([name for name in special if name not in added and inner.token_to_id(name) is not None])


def _extra_tokens(settings: Mapping[str, Any]) -> Any:
    return settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []


def _read_settings(folder: Path) -> dict[str, Any]:
    """As in transformers, the older special_tokens_map.json wins over a config that is as old."""
    config, older = read_settings(folder / "tokenizer_config.json"), read_settings(folder / "special_tokens_map.json")
    if "added_tokens_decoder" in config:
        return older | config
    return config | older


def _add_listed_tokens(
    inner: tokenizers.Tokenizer, folder: Path, settings: Mapping[str, Any], special: Sequence[str]
) -> None:
    """Some repositories list added tokens, or their flags, only outside tokenizer.json."""
    known = {token.content: token for token in inner.get_added_tokens_decoder().values()}
    older = read_settings(folder / "added_tokens.json")
    listed = settings.get("added_tokens_decoder") or {
        index: {"content": name} for name, index in older.items() if name not in known
    }
    for _, entry in sorted(listed.items(), key=lambda item: int(item[0])):
        flags = {"special": entry["content"] in special} | {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
        token = tokenizers.AddedToken(entry["content"], **flags)
        if repr(token) != repr(known.get(token.content)):
            token.special = token.special or token.content in special
            inner.add_tokens([token])


def _content(token: str | Mapping[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]
