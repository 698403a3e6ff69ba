"""The engine's thread. Requests reach it through an inbox, and outputs leave through each caller's outbox."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Concatenate

from quantserve.engine.constraints import Constraint, ForcedAnswer
from quantserve.engine.core import EngineCore
from quantserve.engine.limits import RequestLimits
from quantserve.engine.messages import Outbox, Output, Request
from quantserve.engine.outboxes import Outboxes
from quantserve.engine.ranks import Arguments, RankCalls, Reply
from quantserve.engine.token_rules import RuledAnswer
from quantserve.errors import QuantServeError, RankFailure
from quantserve.text.grammar_cache import Grammar

log = logging.getLogger(__name__)

_IDLE_CHECK_SECONDS = 0.25
_GRAMMAR_THREADS = 4
_INBOX_SECONDS = 0.005  # between two steps. Looking up a long prompt takes milliseconds, and hundreds may come at once


class EngineLoop:
    """Implements `EngineControl`."""

    def __init__(
        self,
        core: EngineCore,
        vocab_size: int,
        start_grammar: Callable[[Grammar], Constraint],
        outboxes: Outboxes | None = None,
    ) -> None:
        self.stats = core.stats
        self.max_model_len = core.max_model_len
        self.vocab_size = vocab_size
        self.limits = RequestLimits(
            max_model_len=core.max_model_len, vocab_size=vocab_size, image_tokens=core.scheduler.capacity.image_tokens
        )
        self.failure: QuantServeError | None = None
        self._core = core
        self._start_grammar = start_grammar
        self._grammar_threads = ThreadPoolExecutor(_GRAMMAR_THREADS, "grammar")
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._outboxes = outboxes or Outboxes()
        self._failure_lock = threading.Lock()  # no request may enter the inbox after its last emptying
        self._last_turn = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def stalled_seconds(self) -> float:
        return time.monotonic() - self._last_turn

    def submit(self, request: Request, outbox: Outbox) -> None:
        self.limits.check(request)
        self.enqueue(request, outbox)

    def enqueue(self, request: Request, outbox: Outbox) -> None:
        """As `submit`, for one that has been checked."""
        with self._failure_lock:
            if self.failure is not None:
                raise RankFailure(str(self.failure))
            self._inbox.put(partial(self._receive, request, outbox))

    def cancel(self, request_id: int) -> None:
        self._inbox.put(partial(self._cancel, request_id))

    def wait_until_idle(self) -> None:
        idle = threading.Event()

        def finish_steps() -> None:
            while self.failure is None and self._core.busy:
                self._core.turn(self._outboxes.publish)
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
        return self._between_steps(lambda: self._core.ranks.call(method, *arguments, **keywords))

    def resize_adapters(self, slots: int) -> None:
        self._between_steps(lambda: self._core.adapters.resize(slots))

    def forget_adapter(self, key: str) -> None:
        self._between_steps(lambda: self._core.adapters.forget(key))

    def restart_stats(self) -> None:
        self.stats.restart()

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
                self._core.turn(self._outboxes.publish)
        except QuantServeError as error:
            self._fail(error)
        except BaseException as error:  # a panic in a Rust library is no Exception
            log.exception("The engine failed")
            self._fail(RankFailure(f"The engine failed with {error!r}. Restart it, and please report this."))
        self._core.flush(self._outboxes.publish)
        while not self._inbox.empty():
            self._inbox.get()()
        self._grammar_threads.shutdown(wait=False, cancel_futures=True)
        assert self.failure is not None
        self._outboxes.fail_all(self.failure)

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
        self._outboxes.open(request.id, outbox)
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
            self._outboxes.publish([Output(request.id, error=error)])

    def _cancel(self, request_id: int) -> None:
        if self._outboxes.close(request_id) and self.failure is None:
            self._core.cancel(request_id)

    def _fail(self, error: QuantServeError) -> None:
        with self._failure_lock:
            self.failure = self.failure or error
