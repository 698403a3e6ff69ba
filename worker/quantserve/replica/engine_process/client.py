"""The server's side of the engine's process: stand-ins for its ranks and its engine."""

from __future__ import annotations

import contextlib
import itertools
import logging
import queue
import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Concatenate, Self

import numpy as np

from quantserve.engine.limits import RequestLimits
from quantserve.engine.messages import EngineStats, Outbox, Request
from quantserve.engine.outboxes import Outboxes
from quantserve.engine.ranks import Arguments, RankCalls, Reply
from quantserve.errors import QuantServeError, RankFailure
from quantserve.plan import Plan
from quantserve.ranks.channel import Channel
from quantserve.ranks.launcher import Helper
from quantserve.ranks.pods import Members
from quantserve.replica.engine_process.messages import Answer, Call, Cancel, ExpertCounts, News, RayAddress
from quantserve.text.grammar_cache import GrammarCache
from quantserve.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_CHILD = "quantserve.replica.engine_process.child"
_TICK_SECONDS = 0.1
_DIED = "The engine's process died. If it crashed, the log has its stack. If it was killed for memory, give it more."


class EngineProcess:
    """Implements `RankControl` from the start, and `EngineControl` once it is assembled."""

    stats: EngineStats
    max_model_len: int
    vocab_size: int

    def __init__(self, plan: Plan, members: Members | None) -> None:
        self.failure: QuantServeError | None = None
        self._members = members
        self._failure_lock = threading.Lock()  # no request may get an outbox after they were all failed
        self._outboxes = Outboxes()
        self._unsent: queue.SimpleQueue[Call | Cancel | Request | None] = queue.SimpleQueue()
        self._answers: dict[int, queue.SimpleQueue[Answer]] = {}
        self._call_ids = itertools.count()
        self._expert_counts: dict[int, np.ndarray] = {}
        self._last_turn = time.monotonic()
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        with theirs:
            self._process = Helper(_CHILD, pass_fds=[theirs.fileno()])
            self._process.send({"socket": theirs.fileno()})
        try:
            for action in (self._send, self._listen):
                threading.Thread(target=self._repeat, args=(action, self._channel), daemon=True).start()
            if members is None:
                self._ask("host", "start_ranks", plan, None)
            else:
                self._ask("host", "start_ranks", plan, members.group, check=members.check)
        except BaseException:
            self.close()
            raise

    def assemble(self, tokenizer: Tokenizer | None, grammars: GrammarCache) -> Self:
        """`grammars` are the server's. Both processes compile grammars, so both index the vocabulary beforehand."""
        self._limits: RequestLimits = self._ask("host", "assemble", tokenizer)
        self.max_model_len = self._limits.max_model_len
        self.vocab_size = self._limits.vocab_size
        grammars.on_indexing = partial(self._ask, "grammars", "index_vocabulary")
        return self

    @property
    def stalled_seconds(self) -> float:
        return time.monotonic() - self._last_turn

    def submit(self, request: Request, outbox: Outbox) -> None:
        self._limits.check(request)
        with self._failure_lock:
            if self.failure is not None:
                raise RankFailure(str(self.failure))
            self._outboxes.open(request.id, outbox)
        self._unsent.put(request)

    def cancel(self, request_id: int) -> None:
        if self._outboxes.close(request_id):
            self._unsent.put(Cancel(request_id))

    def call(
        self,
        method: Callable[Concatenate[RankCalls, Arguments], Reply],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> list[Reply]:
        return self._ask("ranks", "call", method, *arguments, keywords=keywords)

    def call_ranks(
        self,
        method: Callable[Concatenate[RankCalls, Arguments], Reply],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> list[Reply]:
        return self._ask("engine", "call_ranks", method, *arguments, keywords=keywords)

    def wait_until_idle(self) -> None:
        self._ask("engine", "wait_until_idle")

    def restart_stats(self) -> None:
        self._ask("engine", "restart_stats")

    def resize_adapters(self, slots: int) -> None:
        self._ask("engine", "resize_adapters", slots)

    def forget_adapter(self, key: str) -> None:
        self._ask("engine", "forget_adapter", key)

    def expert_counts(self) -> dict[int, np.ndarray]:
        return self._expert_counts

    def close(self) -> None:
        self._fail(RankFailure("The engine has been shut down."))
        self._unsent.put(None)
        self._channel.close()
        self._process.stop()

    def _ask(
        self,
        target: Any,
        method: str,
        *arguments: Any,
        keywords: dict[str, Any] | None = None,
        check: Callable[[], None] | None = None,
    ) -> Any:
        """`check` may raise while it waits."""
        call = Call(id=next(self._call_ids), target=target, method=method, arguments=arguments, keywords=keywords or {})
        answers = self._answers[call.id] = queue.SimpleQueue()
        self._unsent.put(call)
        while True:
            try:
                answer = answers.get(timeout=_TICK_SECONDS)
                break
            except queue.Empty:
                if self.failure is not None:
                    raise RankFailure(str(self.failure)) from None
                if check is not None:
                    check()
        if answer.error is not None:
            raise answer.error
        return answer.value

    def _send(self, channel: Channel) -> None:
        """On a thread of its own, since an image takes long to send. What is sent together shares its pixels."""
        messages = [self._unsent.get()]
        while not self._unsent.empty():
            messages.append(self._unsent.get())
        with contextlib.suppress(OSError):  # the listener says why
            channel.send([message for message in messages if message is not None])

    def _repeat(self, action: Callable[[Channel], None], channel: Channel) -> None:
        try:
            while self.failure is None:
                action(channel)
        except OSError:
            self._fail(RankFailure(_DIED))
        except Exception as error:
            log.exception("The engine failed")
            self._fail(RankFailure(f"The engine failed with {error!r}. Restart it, and please report this."))

    def _listen(self, channel: Channel) -> None:
        match message := channel.receive():
            case list():
                self._take_news(News.unpack(message))
            case Answer():
                self._answers.pop(message.call_id).put(message)
            case ExpertCounts():
                self._expert_counts = message.by_layer
            case RayAddress() if self._members is not None:
                self._members.announce(message.address)
            case logging.LogRecord():
                logging.getLogger(message.name).handle(message)

    def _take_news(self, news: News) -> None:
        self.stats = news.stats
        self._last_turn = time.monotonic() - news.stalled_seconds
        self._outboxes.publish(news.outputs)
        if news.failure is not None:
            self._fail(news.failure)

    def _fail(self, error: QuantServeError) -> None:
        with self._failure_lock:
            self.failure = self.failure or error
        self._outboxes.fail_all(self.failure)
