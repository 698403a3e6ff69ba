"""Token ids to text, one at a time."""

from __future__ import annotations

import codecs
from collections.abc import Sequence

from quantserve.text.tokenizer import Tokenizer


class TextStream:
    """Holds back only an unfinished character, and a tail that may become a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], stop: Sequence[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._stops = [string for string in stop if string]
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._is_opening = all(token in tokenizer.special_ids for token in prompt_ids)
        self._held = ""
        self.characters = 0  # decoded so far, held ones included
        self.stopped = False

    def push(self, token: int) -> str:
        if self.stopped or token in self._tokenizer.special_ids:
            return ""
        raw = self._tokenizer.opening_bytes(token) if self._is_opening else self._tokenizer.token_bytes(token)
        self._is_opening = False
        return self._release(self._utf8.decode(raw))

    def finish(self) -> str:
        if self.stopped:
            return ""
        text = self._release(self._utf8.decode(b"", final=True)) + self._held
        self._held = ""
        return text

    def _release(self, decoded: str) -> str:
        self.characters += len(decoded)
        if not self._stops:
            return decoded
        text = self._held + decoded
        # The stop string that ends first wins: no other rule is independent of how the text is cut.
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        safe = min(undecided_from(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]


def undecided_from(text: str, marker: str) -> int:
    """Where the longest tail of `text` begins that could grow into `marker`."""
    start = max(len(text) - len(marker) + 1, 0)
    while (start := text.find(marker[0], start)) >= 0:
        if marker.startswith(text[start:]):
            return start
        start += 1
    return len(text)
