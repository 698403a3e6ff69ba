"""The engine's thread. Requests reach it through an inbox, and outputs leave through each caller's outbox."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Concatenate

from quantserve.engine.constraints import Constraint, ForcedAnswer
from quantserve.engine.core import EngineCore
from quantserve.engine.messages import Outbox, Output, Request
from quantserve.engine.ranks import Arguments, RankCalls, Reply
from quantserve.engine.token_rules import RuledAnswer
from quantserve.errors import InvalidRequest, QuantServeError, RankFailure
from quantserve.text.grammar_cache import Grammar

log = logging.getLogger(__name__)

_IDLE_CHECK_SECONDS = 0.25
_GRAMMAR_THREADS = 4
_INBOX_SECONDS = 0.005  # between two steps. Looking up a long prompt takes milliseconds, and hundreds may come at once


class EngineLoop:
    """Implements `TokenEngine`."""

    def __init__(self, core: EngineCore, vocab_size: int, start_grammar: Callable[[Grammar], Constraint]) -> None:
        self.stats = core.stats
        self.max_model_len = core.max_model_len
        self.vocab_size = vocab_size
        self.failure: QuantServeError | None = None
        self._core = core
        self._start_grammar = start_grammar
        self._grammar_threads = ThreadPoolExecutor(_GRAMMAR_THREADS, "grammar")
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._outboxes: dict[int, Outbox] = {}  # by the id of each request that has not ended
        self._failure_lock = threading.Lock()  # no request may enter the inbox after its last emptying
        self._last_turn = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def stalled_seconds(self) -> float:
        return time.monotonic() - self._last_turn

    def submit(self, request: Request, outbox: Outbox) -> None:
        self._validate(request)
        with self._failure_lock:
            if self.failure is not None:
                raise RankFailure(str(self.failure))
            self._inbox.put(partial(self._receive, request, outbox))

    def cancel(self, request_id: int) -> None:
        self._inbox.put(partial(self._cancel, request_id))

    def wait_until_idle(self) -> None:
        """Returns once no step is in flight. A cancelled request's last one may be."""
        idle = threading.Event()

        def finish_steps() -> None:
            while self.failure is None and self._core.busy:
                self._core.turn(self._publish)
            idle.set()

        self._inbox.put(finish_steps)
        while not idle.wait(_IDLE_CHECK_SECONDS):
            if self.failure is not None:
                raise RankFailure(str(self.failure))

    def call_ranks(
        self,
        method: Callable[Concatenate[RankCalls, Arguments], Reply],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> list[Reply]:
        """As `Ranks.call`, while requests run. They wait for it, so it must be quick."""
        return self._between_steps(lambda: self._core.ranks.call(method, *arguments, **keywords))

    def resize_adapters(self, slots: int) -> None:
        self._between_steps(lambda: self._core.adapters.resize(slots))

    def forget_adapter(self, key: str) -> None:
        self._between_steps(lambda: self._core.adapters.forget(key))

    def close(self) -> None:
        self._fail(RankFailure("The engine has been shut down."))
        self._inbox.put(lambda: None)
        self._core.ranks.close()
        if threading.current_thread() is not self._thread:  # the garbage collector may close us from any thread
            self._thread.join()

    def _between_steps(self, action: Callable[[], Reply]) -> Reply:
        """On the engine's thread, after all that is in the inbox, and with no step in flight."""
        result: Future[Reply] = Future()

        def act() -> None:
            if self.failure is None:
                self._core.collect_all()
                result.set_result(action())

        self._inbox.put(act)
        while not wait([result], _IDLE_CHECK_SECONDS).done:
            if self.failure is not None:
                raise RankFailure(str(self.failure))
        return result.result()

    def _run(self) -> None:
        try:
            while self.failure is None:
                self._last_turn = time.monotonic()
                self._read_inbox(wait=not self._core.busy)
                self._core.ranks.check()
                self._core.turn(self._publish)
        except QuantServeError as error:
            self._fail(error)
        except Exception as error:
            log.exception("The engine failed")
            self._fail(RankFailure(f"The engine failed with {error!r}. Restart it, and please report this."))
        self._core.flush(self._publish)
        while not self._inbox.empty():
            self._inbox.get()()
        self._grammar_threads.shutdown(wait=False, cancel_futures=True)
        self._publish([Output(request_id, error=RankFailure(str(self.failure))) for request_id in self._outboxes])

    def _read_inbox(self, *, wait: bool) -> None:
        try:
            first = self._inbox.get(wait, _IDLE_CHECK_SECONDS)
        except queue.Empty:
            return
        deadline = time.monotonic() + _INBOX_SECONDS
        first()
        while not self._inbox.empty() and time.monotonic() < deadline:
            self._inbox.get()()

    def _receive(self, request: Request, outbox: Outbox) -> None:
        self._outboxes[request.id] = outbox
        if self.failure is not None:
            return
        if request.grammar is not None or request.rules is not None:
            # Compiling may take seconds, which the running streams must not wait for.
            compiling = self._grammar_threads.submit(self._start_constraint, request)
            compiling.add_done_callback(lambda done: self._inbox.put(partial(self._add_compiled, request, done)))
        elif request.forced_answer:
            self._core.add(request, ForcedAnswer(request.forced_answer, self.vocab_size))
        else:
            self._core.add(request)

    def _start_constraint(self, request: Request) -> Constraint:
        constraint = None if request.grammar is None else self._start_grammar(request.grammar)
        if request.rules is not None:
            constraint = RuledAnswer(request.rules, self.vocab_size, constraint)
        assert constraint is not None
        for token in request.resumed:
            constraint.advance(token)
        if request.resumed and constraint.is_slow:
            constraint.allowed()  # the second time, on the engine's thread, it is quick
        return constraint

    def _add_compiled(self, request: Request, compiled: Future[Constraint]) -> None:
        if self.failure is not None or request.id not in self._outboxes:
            return
        try:
            self._core.add(request, compiled.result())
        except QuantServeError as error:
            self._publish([Output(request.id, error=error)])

    def _cancel(self, request_id: int) -> None:
        if self._outboxes.pop(request_id, None) is not None and self.failure is None:
            self._core.cancel(request_id)

    def _publish(self, outputs: list[Output]) -> None:
        batches: dict[Outbox, list[Output]] = defaultdict(list)
        for output in outputs:
            outbox = self._outboxes.get(output.request_id)
            if outbox is None:
                continue
            batches[outbox].append(output)
            if output.finish_reason or output.error:
                del self._outboxes[output.request_id]
        for outbox, batch in batches.items():
            outbox(batch)

    def _fail(self, error: QuantServeError) -> None:
        with self._failure_lock:
            self.failure = self.failure or error

    def _validate(self, request: Request) -> None:
        if not request.prompt:
            raise InvalidRequest("The prompt is empty. Give it at least one token.", "prompt")
        length = len(request.prompt) + len(request.resumed)
        longest = self.max_model_len
        if request.sampling.max_tokens > len(request.resumed):
            longest -= 1  # room for one token of the answer
        if length > longest:
            raise InvalidRequest(
                f"The prompt has {length} tokens, but this model's maximum context length is {self.max_model_len}, "
                "the answer included. Shorten the prompt, or raise --max-model-len.",
                "prompt",
                "context_length_exceeded",
            )
        self._check_images(request)
        self._check_ids((*request.prompt, *request.resumed), "prompt")
        self._check_ids(request.sampling.logit_bias, "logit_bias")

    def _check_images(self, request: Request) -> None:
        """One that no step has room for would wait for ever."""
        most = self._core.scheduler.capacity.image_tokens
        for image in request.images:
            if most and image.length > most:
                raise InvalidRequest(f"An image has {image.length} tokens, but this model takes {most}. Shrink it.")

    def _check_ids(self, ids: Collection[int], param: str) -> None:
        if not ids:
            return
        for token in (min(ids), max(ids)):
            if not 0 <= token < self.vocab_size:
                raise InvalidRequest(
                    f"Token id {token} in {param} is outside the vocabulary. Use ids from 0 to {self.vocab_size - 1}.",
                    param,
                )
