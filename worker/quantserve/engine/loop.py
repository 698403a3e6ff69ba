"""The engine's thread, and the door through which other threads reach it."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable, Collection

from quantserve.engine.core import EngineCore
from quantserve.engine.request import Request
from quantserve.errors import InvalidRequest, QuantServeError, RankFailure

log = logging.getLogger(__name__)

_IDLE_CHECK_SECONDS = 0.25


class EngineLoop:
    """Implements `TokenEngine`."""

    def __init__(self, core: EngineCore, vocab_size: int) -> None:
        self.stats = core.stats
        self.max_model_len = core.scheduler.capacity.max_model_len
        self.vocab_size = vocab_size
        self.failure: QuantServeError | None = None
        self._core = core
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._door = threading.Lock()  # nothing may enter the inbox after its last emptying
        self._last_turn = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def stalled_seconds(self) -> float:
        return time.monotonic() - self._last_turn

    def submit(self, request: Request) -> None:
        self._validate(request)
        with self._door:
            if self.failure is not None:
                raise RankFailure(str(self.failure))
            self._inbox.put(lambda: self._core.add(request))

    def cancel(self, request: Request) -> None:
        self._inbox.put(lambda: self._core.cancel(request))

    def wait_until_idle(self) -> None:
        """Returns once no step is in flight. A cancelled request's last one may be."""
        idle = threading.Event()

        def finish_steps() -> None:
            while self.failure is None and self._core.busy:
                self._core.turn()
            idle.set()

        self._inbox.put(finish_steps)
        while not idle.wait(_IDLE_CHECK_SECONDS):
            if self.failure is not None:
                raise RankFailure(str(self.failure))

    def close(self) -> None:
        self._fail(RankFailure("The engine has been shut down."))
        self._inbox.put(lambda: None)
        self._core.ranks.close()
        if threading.current_thread() is not self._thread:  # the garbage collector may close us from any thread
            self._thread.join()

    def _run(self) -> None:
        try:
            while self.failure is None:
                self._last_turn = time.monotonic()
                self._empty_inbox(wait=not self._core.busy)
                self._core.ranks.check()
                self._core.turn()
        except QuantServeError as error:
            self._fail(error)
        except Exception as error:
            log.exception("The engine failed")
            self._fail(RankFailure(f"The engine failed with {error!r}. Restart it, and please report this."))
        self._empty_inbox(wait=False)
        self._core.fail_all(RankFailure(str(self.failure)))

    def _empty_inbox(self, *, wait: bool) -> None:
        try:
            self._inbox.get(wait, _IDLE_CHECK_SECONDS)()
        except queue.Empty:
            return
        while not self._inbox.empty():
            self._inbox.get()()

    def _fail(self, error: QuantServeError) -> None:
        with self._door:
            self.failure = self.failure or error

    def _validate(self, request: Request) -> None:
        if not request.prompt:
            raise InvalidRequest("The prompt is empty. Give it at least one token.", "prompt")
        length = len(request.prompt) + len(request.resumed)
        if length + (request.sampling.max_tokens > len(request.resumed)) > self.max_model_len:
            raise InvalidRequest(
                f"The prompt has {length} tokens, but this model's maximum context length is {self.max_model_len}, "
                "the answer included. Shorten the prompt, or raise --max-model-len.",
                "prompt",
                "context_length_exceeded",
            )
        self._check_ids((*request.prompt, *request.resumed), "prompt")
        self._check_ids(request.sampling.logit_bias, "logit_bias")

    def _check_ids(self, ids: Collection[int], param: str) -> None:
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.vocab_size:
                raise InvalidRequest(
                    f"Token id {token} in {param} is outside the vocabulary. Use ids from 0 to {self.vocab_size - 1}.",
                    param,
                )
