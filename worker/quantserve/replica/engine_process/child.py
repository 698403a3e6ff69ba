"""The engine's process: it starts the ranks, runs the leader, and ends when the server hangs up."""

from __future__ import annotations

import contextlib
import dataclasses
import faulthandler
import gc
import logging
import os
import queue
import signal
import socket
import threading
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import QueueHandler
from typing import NoReturn

import numpy as np

from quantserve.api.logs import log_to
from quantserve.engine.limits import RequestLimits
from quantserve.engine.loop import EngineLoop
from quantserve.engine.messages import NextTokens, Output, Publish, Request
from quantserve.engine.outboxes import Outboxes
from quantserve.engine.ranks import Ranks
from quantserve.errors import QuantServeError, RankFailure
from quantserve.heap import YOUNG_OBJECTS
from quantserve.plan import Plan
from quantserve.ranks.channel import Channel
from quantserve.ranks.launcher import read_from_parent
from quantserve.ranks.pods import PodGroup
from quantserve.ranks.remote import RemoteRanks
from quantserve.ranks.start import start_ranks
from quantserve.replica.assemble import assemble
from quantserve.replica.engine_process.messages import (
    Answer,
    Call,
    Cancel,
    ExpertCounts,
    News,
    RayAddress,
)
from quantserve.text.grammar_cache import GrammarCache
from quantserve.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_NEWS_SECONDS = 0.5
_CALL_THREADS = 4  # a call may wait for the engine, and must not keep another waiting


class _ServersLog(QueueHandler):
    """The server writes it, in its own format."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(queue.SimpleQueue())
        self._channel = channel

    def enqueue(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):
            self._channel.send(record)


@dataclasses.dataclass
class _ServersMembers:
    """Stands for the server's `Members`, which it watches itself."""

    group: PodGroup
    channel: Channel

    def check(self) -> None:
        pass

    def announce(self, ray_address: str) -> None:
        self.channel.send(RayAddress(ray_address))


class _ServersOutboxes(Outboxes):
    """All outputs go to the server as they are. It has the callers' own outboxes."""

    def __init__(self, send: Publish) -> None:
        super().__init__()
        self._send = send

    def publish(self, outputs: Sequence[Output | NextTokens]) -> None:
        for each in outputs:
            if isinstance(each, Output) and (each.finish_reason or each.error):
                self.close(each.request_id)
        self._send(outputs)


class _Host:
    ranks: Ranks
    grammars: GrammarCache

    def __init__(self, channel: Channel) -> None:
        self.engine: EngineLoop | None = None
        self._channel = channel
        self._calls = ThreadPoolExecutor(_CALL_THREADS, "call")
        self._sending_news = threading.Lock()  # or an older count could follow a newer one
        self._pixels: weakref.WeakValueDictionary[bytes, np.ndarray] = weakref.WeakValueDictionary()

    def start_ranks(self, plan: Plan, group: PodGroup | None) -> None:
        self._plan = plan
        self.ranks = start_ranks(plan, _ServersMembers(group, self._channel) if group else None)

    def assemble(self, tokenizer: Tokenizer | None) -> RequestLimits:
        self.grammars = GrammarCache(tokenizer, self._plan.vocab_size)
        self.engine = assemble(self._plan, self.ranks, self.grammars, _ServersOutboxes(self._send_news))
        gc.collect()
        gc.freeze()  # or full collections would pause every stream to walk the model
        threading.Thread(target=self._report, name="news", daemon=True).start()
        return self.engine.limits

    def run(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._obey(self._channel.receive())
        if isinstance(ranks := getattr(self, "ranks", None), RemoteRanks):
            ranks.close()

    def _obey(self, messages: list[Call | Cancel | Request]) -> None:
        for message in messages:
            if isinstance(message, Call):
                self._calls.submit(self._answer, message)
                continue
            assert self.engine is not None
            if isinstance(message, Cancel):
                self.engine.cancel(message.request_id)
            else:
                self._submit(self.engine, message)

    def _submit(self, engine: EngineLoop, request: Request) -> None:
        if request.images:  # each of a completion's choices brings a copy
            images = [
                dataclasses.replace(image, pixels=self._pixels.setdefault(image.digest, image.pixels))
                for image in request.images
            ]
            request = dataclasses.replace(request, images=images)
        try:
            engine.enqueue(request, self._send_news)
        except RankFailure as error:
            self._send_news([Output(request.id, error=error)])

    def _answer(self, call: Call) -> None:
        try:
            target = self if call.target == "host" else getattr(self, call.target)
            answer = Answer(call_id=call.id, value=getattr(target, call.method)(*call.arguments, **call.keywords))
            self._send_news([])
            self._channel.send(answer)
        except QuantServeError as error:
            self._channel.send(Answer(call_id=call.id, error=error))
        except BaseException as error:  # a panic in a Rust library is no Exception
            log.exception("The engine's process failed")
            self._channel.send(Answer(call_id=call.id, error=RankFailure(f"The engine failed with {error!r}.")))

    def _send_news(self, outputs: Sequence[Output | NextTokens]) -> None:
        if (engine := self.engine) is None:
            return
        with self._sending_news, contextlib.suppress(OSError):  # `run` ends the process
            self._channel.send(News(outputs, engine.stats, engine.stalled_seconds, engine.failure).packed())

    def _report(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                time.sleep(_NEWS_SECONDS)
                self._send_news([])
                self._channel.send(ExpertCounts(self.ranks.expert_counts()))


def main() -> NoReturn:
    faulthandler.enable()
    signal.signal(signal.SIGTERM, lambda *_: None)  # systemd sends it to every process, and the server drains first
    connection = socket.socket(fileno=read_from_parent()["socket"])
    connection.set_inheritable(False)  # the server must see it close when this process dies
    channel = Channel(connection)
    log_to(_ServersLog(channel))
    gc.set_threshold(YOUNG_OBJECTS)
    try:
        _Host(channel).run()
    except BaseException:
        log.exception("The engine's process failed")
        os._exit(1)
    os._exit(0)  # even from the middle of a step


if __name__ == "__main__":
    main()
