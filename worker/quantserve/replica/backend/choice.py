"""One of a completion's n choices: tokens in; text, reasoning and tool calls out.

What comes out depends on the completion and the tokens alone. That is why another replica can resume a choice: it reads
the same tokens again, and throws away what they produce.
"""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

from quantserve.engine.messages import Image, Logprobs, Output, Request
from quantserve.replica.backend.completion import Completion
from quantserve.text.parser import AnswerParser, Thinking
from quantserve.text.stream import TextStream
from quantserve.text.tokenizer import Tokenizer
from quantserve.text.tools import MARKUP
from quantserve.text.tools.calls import CallPiece

_NO_REQUEST = -1


class TokenScore(NamedTuple):
    token_id: int
    logprobs: Logprobs | None  # the prompt's first token has none
    text_offset: int


class Choice:
    def __init__(self, completion: Completion, index: int, tokenizer: Tokenizer | None) -> None:
        self.index = index
        self.tokenizer = tokenizer
        self.token_count = 0  # resumed ones included
        self.reasoning_tokens = 0
        self.finish_reason = ""
        self.stop_string = ""

        # What it has read since the last `clear`.
        self.token_ids: list[int] = []
        self.text = ""
        self.reasoning = ""
        self.calls: list[CallPiece] = []
        self.scores: list[TokenScore] = []

        self._completion = completion
        self._end_ids = completion.sampling.stop_token_ids
        self._resumed: list[int] = []
        self._owes_echo = completion.echo is not None
        self._echo_offsets = _echo_offsets(completion, tokenizer)
        self._stops_wait = completion.min_tokens > 0
        stop_anywhere, stop_after_reasoning = _sort_stops(completion, tokenizer)
        self._parser = _parser(completion, stop_after_reasoning)
        self._stream = None
        if tokenizer is not None:
            # A new turn does not begin with the space that SentencePiece puts before a word.
            preceding = () if completion.opens_turn else completion.prompt_ids
            self._stream = TextStream(tokenizer, preceding, stop_anywhere, _shown_markup(completion, tokenizer))
        self._stops = [reader.stops for reader in (self._stream, self._parser) if reader is not None]

    def request(self, images: Sequence[Image] = ()) -> Request:
        """What the engine must do for this choice."""
        completion = self._completion
        sampling = dataclasses.replace(completion.sampling, choice=self.index)
        if self._resumed:
            sampling = dataclasses.replace(sampling, prompt_logprobs=None)  # they went out with the first token
        return Request(
            prompt=completion.prompt_ids,
            sampling=sampling,
            group=completion.group,
            adapter=completion.adapter,
            priority=completion.priority,
            tenant=completion.tenant,
            tenant_priority=completion.tenant_priority,
            resumed=self._resumed,
            grammar=completion.grammar,
            rules=completion.rules,
            images=tuple(images),
            cache_salt=completion.cache_salt,
        )

    def resume(self, token_ids: list[int]) -> None:
        """Go on after these tokens of another replica's. With no room for more, the choice finishes at once."""
        sampling = self._completion.sampling
        if token_ids:
            self._resumed = token_ids
            self.read(Output(_NO_REQUEST, token_ids))
            self.clear()
        elif sampling.prompt_logprobs is not None:
            return  # only the engine can score the prompt
        if not self.finish_reason and len(token_ids) >= sampling.max_tokens:
            self.read(Output(_NO_REQUEST, finish_reason="length"))

    def read(self, output: Output) -> bool:
        """Take in one step's output, or raise its error. Returns whether the choice has finished."""
        if output.error is not None:
            raise output.error
        if self._owes_echo:
            self._echo(output.prompt_logprobs or ())
        ending = output.finish_reason
        for position, token in enumerate(output.token_ids):
            is_end = token in self._end_ids
            self.token_count += 1
            self.token_ids.append(token)
            if output.logprobs and not (is_end and self._completion.is_chat):
                self.scores.append(TokenScore(token, output.logprobs[position], self._text_offset()))
            if self._stops_wait:
                self._pause_stops(self.token_count <= self._completion.min_tokens)
            if self._stream is not None and (not is_end or self._completion.keeps_stop):
                self._write(self._stream.push(token))
            if is_end or self.is_stopped():
                ending = "stop"
                break
        if not ending:
            return False
        self._finish(ending)
        return True

    def clear(self) -> None:
        self.token_ids = []
        self.text = ""
        self.reasoning = ""
        self.calls = []
        self.scores = []

    def call_id(self, call: CallPiece) -> str:
        completion, tool_format = self._completion, self._completion.tool_format
        if tool_format and (own := tool_format.call_id(call.name, call.index, completion.earlier_call_ids)):
            return own
        name = f"{completion.id}/{self.index}/{call.index}"
        return "call_" + hashlib.sha256(name.encode()).hexdigest()[:24]

    def is_stopped(self) -> bool:
        """By its text: a stop string has come, or the one call that was allowed is whole."""
        if self._stream is not None and self._stream.stopped:
            return True
        return self._parser is not None and self._parser.done

    def _pause_stops(self, is_paused: bool) -> None:
        self._stops_wait = is_paused
        for stops in self._stops:
            stops.is_paused = is_paused

    def _finish(self, reason: str) -> None:
        if self._stream is not None:
            text = self._stream.finish()
            self._write(text, last=True, is_cut=reason != "stop" or self._stream.stopped)
        if self.is_stopped():  # by text that was held back until now
            reason = "stop"
        if reason == "stop" and self._parser is not None and self._parser.has_whole_call():
            reason = "tool_calls"
        self.stop_string = next((stops.matched for stops in self._stops if stops.matched), "")
        if self._completion.keeps_stop:
            self.text += self.stop_string
        self.finish_reason = reason

    def _write(self, text: str, last: bool = False, is_cut: bool = False) -> None:
        if self._parser is None:
            self.text += text
            return
        parsed = self._parser.push(text, last=last, is_cut=is_cut)
        self.text += parsed.content
        if parsed.reasoning:
            self.reasoning += parsed.reasoning
            self.reasoning_tokens = self.token_count
        for piece in parsed.calls:
            if piece.name or not self.calls:
                self.calls.append(piece)
            else:
                self.calls[-1].arguments += piece.arguments

    def _text_offset(self) -> int:
        echoed = len(self._completion.echo or "")
        return echoed if self._stream is None else echoed + self._stream.characters

    def _echo(self, prompt_logprobs: Sequence[Logprobs]) -> None:
        self._owes_echo = False
        self.text = self._completion.echo or ""
        if self._completion.sampling.prompt_logprobs is not None:
            self.scores += map(TokenScore, self._completion.prompt_ids, [None, *prompt_logprobs], self._echo_offsets)


def spell_token(tokenizer: Tokenizer | None, token: int) -> tuple[str, bytes]:
    """A token's name among log-probabilities, and its bytes, which may be part of a character."""
    raw = b"" if tokenizer is None else tokenizer.token_bytes(token)
    try:
        return raw.decode() or f"token_id:{token}", raw
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw), raw


def _parser(completion: Completion, stop: Sequence[str]) -> AnswerParser | None:
    is_plain = completion.thinking is Thinking.NO and not completion.tools
    if is_plain or completion.tool_format is None:
        return None
    return AnswerParser(
        completion.thinking,
        completion.tool_format,
        completion.tools,
        completion.one_call,
        stop,
        thought_format=completion.thought_format,
        enforced=completion.enforced,
    )


def _shown_markup(completion: Completion, tokenizer: Tokenizer) -> Collection[str]:
    """The special tokens that the client, a grammar or the parser takes for text."""
    if completion.keeps_special_tokens:
        return tokenizer.special
    if completion.grammar is not None or completion.tools:
        return MARKUP
    return () if completion.thinking is Thinking.NO else completion.thought_format.marks


def _sort_stops(completion: Completion, tokenizer: Tokenizer | None) -> tuple[list[str], list[str]]:
    """The stop strings that count anywhere, and those that wait until the reasoning is over.

    Clients choose them for the answer, and a thought that met one would leave none. Only markup is meant for both.
    """
    stops = list(completion.stop)
    if completion.thinking is Thinking.NO or tokenizer is None:
        return stops, []
    markup = (*completion.thought_format.marks, *tokenizer.special)
    anywhere = [stop for stop in stops if any(name in stop for name in markup)]
    return anywhere, [stop for stop in stops if stop not in anywhere]


def _echo_offsets(completion: Completion, tokenizer: Tokenizer | None) -> list[int]:
    """Where each token begins in the echoed text, which may or may not spell out the special ones."""
    ids, text = completion.prompt_ids, completion.echo
    if text is None or completion.sampling.prompt_logprobs is None:
        return []
    if tokenizer is None:
        return [0] * len(ids)
    stream = TextStream(tokenizer, ())
    offsets = []
    position = 0
    for token in ids:
        offsets.append(position)
        if token in tokenizer.special_ids:
            name = tokenizer.token_bytes(token).decode()
            if text.startswith(name, position):
                position += len(name)
        position += len(stream.push(token))
    return offsets
