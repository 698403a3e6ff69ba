"""One choice of a request: its tokens in, deltas out.

What comes out depends on the job and the tokens alone. That is why another replica can take an answer up: it reads the
same tokens again, and throws away what they produce.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence

from quantserve.engine.messages import Logprobs, Output
from quantserve.replica.backend.job import Job
from quantserve.replica.backend.prompts import true_unless_set
from quantserve.text.parser import END_THINK, THINK, Thinking
from quantserve.text.stream import TextStream
from quantserve.text.tokenizer import Tokenizer
from quantserve_proto import inference_pb2 as pb

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Answer:
    def __init__(self, job: Job, choice: int, tokenizer: Tokenizer | None) -> None:
        self.choice = choice
        self.tokens = 0
        self.finish_reason = ""
        self._job = job
        self._tokenizer = tokenizer
        self._is_chat = bool(job.request.messages)
        # A new turn is a text of its own, so it does not begin with the space that SentencePiece puts there.
        is_new_turn = self._is_chat and true_unless_set(job.request, "add_generation_prompt")
        stop_anywhere, stop_after_reasoning = _sort_stops(job, tokenizer)
        self._text = TextStream(tokenizer, () if is_new_turn else job.prompt_ids, stop_anywhere) if tokenizer else None
        self._parser = job.new_parser(stop_after_reasoning)
        self._owes_echo = job.request.echo
        self._echoed = 0  # characters

    def read(self, output: Output, delta: pb.Delta) -> None:
        """Add what a step's output means to `delta`, which may hold earlier steps."""
        if self._owes_echo:
            self._echo(output.prompt_logprobs, delta)
        ending = output.finish_reason
        for index, token in enumerate(output.token_ids):
            is_end = token in self._job.sampling.stop_token_ids
            self.tokens += 1
            delta.token_ids.append(token)
            if output.logprobs and not (is_end and self._is_chat):
                offset = self._echoed + (self._text.characters if self._text else 0)
                self._report(token, output.logprobs[index], offset, delta)
            if self._text and not is_end:
                self._write(self._text.push(token), delta)
            if is_end or self._is_stopped():
                ending = "stop"
                break
        if ending:
            self._finish(ending, delta)

    def _is_stopped(self) -> bool:
        return bool((self._text and self._text.stopped) or (self._parser and self._parser.done))

    def _finish(self, reason: str, delta: pb.Delta) -> None:
        if self._text:
            self._write(self._text.finish(), delta, last=True)
        if self._is_stopped():  # by text that was held back until now
            reason = "stop"
        has_called = reason == "stop" and self._parser and self._parser.has_whole_call()
        self.finish_reason = delta.finish_reason = "tool_calls" if has_called else reason

    def _write(self, text: str, delta: pb.Delta, last: bool = False) -> None:
        if self._parser is None:
            delta.text += text
            return
        parsed = self._parser.push(text, last=last)
        delta.text += parsed.content
        delta.reasoning += parsed.reasoning
        for piece in parsed.calls:
            if piece.name:
                delta.tool_calls.add(index=piece.index, id=self._call_id(piece.index), name=piece.name)
            elif not delta.tool_calls:
                delta.tool_calls.add(index=piece.index)
            delta.tool_calls[-1].arguments_json += piece.arguments

    def _call_id(self, index: int) -> str:
        return "call_" + hashlib.sha256(f"{self._job.state.id}/{self.choice}/{index}".encode()).hexdigest()[:24]

    def _echo(self, logprobs: Sequence[Logprobs] | None, delta: pb.Delta) -> None:
        ids, tokenizer = self._job.prompt_ids, self._tokenizer
        text = self._job.request.prompt or (tokenizer.decode(ids, skip_special_tokens=False) if tokenizer else "")
        delta.text += text
        self._owes_echo, self._echoed = False, len(text)
        if self._job.sampling.prompt_logprobs is not None:
            offsets = _offsets(tokenizer, ids, text) if tokenizer else [0] * len(ids)
            for token, found, offset in zip(ids, [None, *(logprobs or ())], offsets, strict=False):
                self._report(token, found, offset, delta)

    def _report(self, token: int, logprobs: Logprobs | None, offset: int, delta: pb.Delta) -> None:
        entry = delta.logprobs.add(text_offset=offset)
        self._describe(entry, token, logprobs.chosen if logprobs else None)
        for other, logprob in logprobs.top if logprobs else ():
            self._describe(entry.top.add(), other, logprob)

    def _describe(self, entry: pb.TokenLogprob, token: int, logprob: float | None) -> None:
        entry.token_id = token
        entry.token_bytes = raw = self._tokenizer.token_bytes(token) if self._tokenizer else b""
        try:
            entry.token = raw.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            entry.token = "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
        if logprob is not None:
            entry.logprob = logprob if math.isfinite(logprob) else _LEAST_LOGPROB


def _sort_stops(job: Job, tokenizer: Tokenizer | None) -> tuple[list[str], list[str]]:
    """The stop strings that count anywhere, and those that wait until the reasoning is over.

    Clients choose them for the answer, and a thought that met one would leave none. Only markup is meant for both.
    """
    stops = list(job.request.stop)
    if job.thinking is Thinking.NO or tokenizer is None:
        return stops, []
    markup = (THINK, END_THINK, *tokenizer.special)
    anywhere = [stop for stop in stops if any(name in stop for name in markup)]
    return anywhere, [stop for stop in stops if stop not in anywhere]


def _offsets(tokenizer: Tokenizer, ids: Sequence[int], text: str) -> list[int]:
    """Where each token begins in `text`, which may or may not spell out the special ones."""
    stream, offsets, position = TextStream(tokenizer, ()), [], 0
    for token in ids:
        offsets.append(position)
        name = tokenizer.token_bytes(token).decode() if token in tokenizer.special_ids else ""
        position += len(stream.push(token)) + (len(name) if text.startswith(name, position) else 0)
    return offsets
