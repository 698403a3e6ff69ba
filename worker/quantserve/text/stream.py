"""Token ids to text, one at a time."""

from __future__ import annotations

import codecs
from collections.abc import Collection, Sequence
from itertools import compress

from quantserve.text.tokenizer import Tokenizer


class TextStream:
    """Holds back only an unfinished character, and a tail that may become a stop string."""

    def __init__(
        self, tokenizer: Tokenizer, prompt_ids: Sequence[int], stop: Sequence[str] = (), markup: Collection[str] = ()
    ) -> None:
        """The text continues that of `prompt_ids`, if there are any. Of special tokens, it shows only `markup`."""
        self._tokenizer = tokenizer
        self._markup = markup
        self._stops = StopStrings(stop)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._is_opening = all(token in tokenizer.special_ids for token in prompt_ids)
        self.characters = 0  # decoded so far, held ones included

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    @property
    def stops(self) -> StopStrings:
        return self._stops

    def push(self, token: int) -> str:
        if token in self._tokenizer.special_ids:
            name = self._tokenizer.decode([token], skip_special_tokens=False)
            if name not in self._markup:
                return self._stops.push(name, shown=False)
        raw = self._tokenizer.opening_bytes(token) if self._is_opening else self._tokenizer.token_bytes(token)
        self._is_opening = self._is_opening and not self._tokenizer.token_bytes(token)
        return self._release(self._utf8.decode(raw))

    def finish(self) -> str:
        return self._release(self._utf8.decode(b"", final=True)) + self._stops.finish()

    def _release(self, decoded: str) -> str:
        self.characters += len(decoded)
        return self._stops.push(decoded)


class StopStrings:
    """Passes text on up to the first stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self._shown: list[bool] = []  # for each held character
        self.stopped = False
        self.matched = ""
        self.is_paused = False

    def push(self, text: str, shown: bool = True) -> str:
        """Text that is not `shown`, the name of a special token, can still be part of a stop string."""
        if self.stopped:
            return ""
        if not self._stops or self.is_paused:
            return text if shown else ""
        self._held += text
        self._shown += [shown] * len(text)
        # The stop string that ends first wins: no other rule is independent of how the text is cut.
        found = [(start + len(stop), start) for stop in self._stops if (start := self._held.find(stop)) >= 0]
        if found:
            self.stopped = True
            end, start = min(found)
            self.matched = self._held[start:end]
            return self._take(start)
        return self._take(min(undecided_from(self._held, stop) for stop in self._stops))

    def finish(self) -> str:
        return "" if self.stopped else self._take(len(self._held))

    def _take(self, length: int) -> str:
        text = "".join(compress(self._held[:length], self._shown))
        self._held = self._held[length:]
        del self._shown[:length]
        return text


def undecided_from(text: str, marker: str, start: int = 0) -> int:
    """Where the longest tail of `text` begins that could grow into `marker`."""
    start = max(len(text) - len(marker) + 1, start)
    while (start := text.find(marker[0], start)) >= 0:
        if marker.startswith(text[start:]):
            return start
        start += 1
    return len(text)
