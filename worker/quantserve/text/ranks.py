"""tiktoken's kind of vocabulary, which Llama 3, Kimi and Tekken have: tokens in order of rank, and no merges."""

from __future__ import annotations

import base64
from collections.abc import Collection, Sequence
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from quantserve.checkpoint.header import refuse_lfs_pointer
from quantserve.text.byte_level import spell


def read_ranks(path: Path) -> list[bytes] | None:
    """The tokens of a file with `BASE64 RANK` on each line. None for any other file, or one that lacks lines."""
    content = path.read_bytes()
    refuse_lfs_pointer(path.name, content)
    try:
        lines = map(bytes.split, filter(None, content.splitlines()))
        by_rank = {int(rank): base64.b64decode(token, validate=True) for token, rank in lines}
        tokens = [by_rank[rank] for rank in range(len(by_rank))]
    except (ValueError, KeyError):
        return None
    return tokens if len(tokens) >= 256 else None


def ranked_tokenizer(
    tokens: Sequence[bytes], words: pre_tokenizers.PreTokenizer, special_before: Sequence[str] = ()
) -> tokenizers.Tokenizer:
    """It encodes as tiktoken does. The ranks' ids follow those of `special_before`."""
    ids = {spell(token): index for index, token in enumerate(tokens, len(special_before))}
    merges = merges_by_rank(ids)
    ids |= {name: index for index, name in enumerate(special_before)}
    tokenizer = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = words
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special_before))
    return tokenizer


def merges_by_rank(ranked: Collection[str]) -> list[tuple[str, str]]:
    """tiktoken merges whichever neighbours make the token of lowest rank, so every way to halve a token is a merge."""
    return [
        (token[:cut], token[cut:])
        for token in ranked
        for cut in range(1, len(token))
        if token[:cut] in ranked and token[cut:] in ranked
    ]
