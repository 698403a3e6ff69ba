"""Read the token ids of a client that has another tokenizer than the model, as LangChain's has by default."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from quantserve.checkpoint import side_files
from quantserve.errors import CheckpointError
from quantserve.text.ranks import read_ranks
from quantserve.text.tokenizer import load_tokenizer


@dataclass(frozen=True)
class InputTokenizer:
    size: int
    decode: Callable[[Sequence[int]], str]
    frame: tuple[list[int], list[int]] | None = None  # the special tokens before a text, and after it


def load_input_tokenizer(name: str) -> InputTokenizer:
    path = Path(name).expanduser()
    if path.is_file():
        if tokens := read_ranks(path):
            return InputTokenizer(len(tokens), lambda ids: b"".join(tokens[i] for i in ids).decode(errors="replace"))
    elif tokenizer := load_tokenizer(side_files(name)):
        size = max([tokenizer.last_ordinary_id, *tokenizer.added.values()]) + 1
        return InputTokenizer(size, tokenizer.decode, tokenizer.frame)
    message = f"--input-tokenizer {name} is no tokenizer. Name a tiktoken file, or a model that has a tokenizer.json."
    raise CheckpointError.of("invalid_tokenizer", message)
