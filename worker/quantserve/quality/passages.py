"""Token ids to run a model on, and reading them from a text of any length."""

from __future__ import annotations

import pickle
import re
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from quantserve.errors import OptionError, QuantServeError
from quantserve.text.tokenizer import Tokenizer

BUILT_IN_TEXT = Path(__file__).with_name("texts") / "evaluation.txt"
SENSITIVITY_TEXT = BUILT_IN_TEXT.with_name("sensitivity.txt")  # another, so that the first stays unseen

MOST_TOKENS = 16384  # of one passage, since the reference holds a head's whole square of attention scores

_READ_CHARACTERS = 1 << 15
_UP_TO_LAST_WORD = re.compile(r".*\w(?= \w)", re.DOTALL)  # no token reaches across a space between words


@dataclass(frozen=True, kw_only=True)
class Passage:
    """It is run by itself, with nothing before it."""

    ids: list[int]
    first_scored: int = 1  # the tokens from here on are predicted
    line: int | None = None  # of a chat, in its file


class Passages:
    """Kept in a temporary file, so that all input is checked before any model runs and memory does not grow with it."""

    def __init__(self, passages: Iterable[Passage], most_tokens: int | None = None) -> None:
        """It stops after the passage that reaches `most_tokens`."""
        with _in_temporary_folder():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)  # closing the buffer would try a failed write again
        self._count = 0
        self.tokens = 0
        for passage in passages:
            with _in_temporary_folder():
                pickle.dump(passage, self._file)
                self._file.flush()
            self._count += 1
            self.tokens += len(passage.ids)
            if most_tokens is not None and self.tokens >= most_tokens:
                break

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Passage]:
        offset = 0
        for _ in range(self._count):
            self._file.seek(offset)
            passage = pickle.load(self._file)
            offset = self._file.tell()
            yield passage


@contextmanager
def _in_temporary_folder() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"Cannot keep the text's tokens in a temporary file: {error.strerror}."
        raise QuantServeError(f"{cause} Free some space, or set TMPDIR to another folder.") from None


def in_batches(passages: Iterable[Passage], tokens: int) -> Iterator[list[Passage]]:
    """A passage that is longer than `tokens` goes alone."""
    batch: list[Passage] = []
    held = 0
    for passage in passages:
        if batch and held + len(passage.ids) > tokens:
            yield batch
            batch = []
            held = 0
        batch.append(passage)
        held += len(passage.ids)
    if batch:
        yield batch


def read_text(path: Path, tokenizer: Tokenizer, window: int) -> Iterator[Passage]:
    """Consecutive passages of `window` tokens, each with the BOS that a prompt would have."""
    room = window - len(tokenizer.with_special_tokens([]))
    waiting: list[int] = []
    has_words = False
    for index, piece in enumerate(_pieces(path)):
        has_words |= not piece.isspace()
        if index == 0 and tokenizer.encode("a", add_special_tokens=False) != tokenizer.encode_literally("a"):
            piece = " " + piece  # as SentencePiece begins a text
        waiting += tokenizer.encode_literally(piece)
        while has_words and len(waiting) > room + 1:
            yield Passage(ids=tokenizer.with_special_tokens(waiting[:room]))
            del waiting[:room]
    last = tokenizer.with_special_tokens(waiting[:room])
    if not has_words or len(last) < 2:
        raise OptionError(f"{path} is empty, or holds a single token. Give a text of a few thousand words.")
    yield Passage(ids=last)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise OptionError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def _pieces(path: Path) -> Iterator[str]:
    """Cut where the pieces give the tokens that the whole would."""
    rest = ""
    with open_text(path) as file:
        while more := file.read(_READ_CHARACTERS):
            if "\0" in more:  # UTF-16 without a BOM decodes as UTF-8
                raise OptionError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8, without them.")
            text = rest + more
            match = _UP_TO_LAST_WORD.match(text)
            cut = match.end() if match else len(text)
            yield text[:cut]
            rest = text[cut:]
    if rest:
        yield rest
