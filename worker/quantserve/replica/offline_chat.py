"""`Engine.chat`: a conversation goes the way of a body sent to /v1/chat/completions, without the HTTP."""

from __future__ import annotations

import asyncio
import json
import queue
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from quantserve.api.errors import renaming
from quantserve.api.http.openai.convert import read_chat
from quantserve.api.options import ChatOptions, ServerOptions
from quantserve.errors import InvalidRequest
from quantserve.replica.backend.choice import Choice
from quantserve.replica.backend.completion import Completion
from quantserve.replica.backend.images import image_parts
from quantserve.replica.backend.mailbox import BlockingMailbox
from quantserve.replica.backend.prepare import CompletionMaker, CompletionMakers
from quantserve.replica.replica import Replica
from quantserve.text.generation import load_generation_defaults
from quantserve.waiting import take
from quantserve_proto import inference_pb2 as pb

_HTTP_ONLY = ("messages", "model", "stream", "stream_options", "return_tokens_as_token_ids")


class OfflineChat:
    def __init__(self, replica: Replica, options: ChatOptions, limits: ServerOptions) -> None:
        generation = replica.generation
        if options.own_sampling:  # `Engine` starts without these, since `generate` has no use for them
            generation = load_generation_defaults(replica.generation_source, replica.tokenizer, options)
        self._makers = CompletionMakers(replica, options, generation)
        self._images = self._makers[None].images
        self._engine = replica.engine
        self._tokenizer = replica.tokenizer
        self._limits = limits
        self._max_pixel_bytes = options.max_total_pixel_bytes

    def run(self, conversations: Sequence[Any], parameters: Mapping[str, Any], adapter: str | None) -> list[Choice]:
        """The finished choices of each conversation in turn."""
        for name in _HTTP_ONLY:
            if parameters.get(name):
                raise InvalidRequest(f"Engine.chat does not take {name}. Leave it out.", name)
        prepared = [self._prepare(self._makers[adapter], messages, parameters) for messages in conversations]
        choices: list[Choice] = []
        with_images: list[tuple[int, list[Choice]]] = []  # each running completion's pixel bytes and choices
        with BlockingMailbox(self._engine) as mailbox:
            for completion, files in prepared:
                own = [Choice(completion, index, self._tokenizer) for index in range(completion.n)]
                if files:
                    with_images.append((completion.pixel_bytes, own))
                    self._wait_for_room(mailbox, with_images)
                self._submit(mailbox, completion, own, files)
                choices += own
            mailbox.wait_for_all()
        if parameters.get("include_reasoning") is False:
            for choice in choices:
                choice.reasoning = ""
        return choices

    def _prepare(
        self, maker: CompletionMaker, messages: Any, parameters: Mapping[str, Any]
    ) -> tuple[Completion, list[bytes]]:
        try:
            raw = json.dumps({**parameters, "messages": messages}).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequest(f"Messages and parameters must be what JSON can hold: {error}.") from None
        question = read_chat(raw, self._limits)
        files = self._load_images(question.request)
        with renaming(question.field_names):
            return maker.make(question.request, files), files

    def _load_images(self, request: pb.GenerateRequest) -> list[bytes]:
        if not image_parts(request.messages):
            return []
        # On another thread, because this one may be running an event loop already, as in a notebook.
        finished: queue.SimpleQueue[Future[list[bytes]]] = queue.SimpleQueue()
        pool = ThreadPoolExecutor(1, "images")
        pool.submit(asyncio.run, self._images.load(request.messages)).add_done_callback(finished.put)
        pool.shutdown(wait=False)
        return take(finished).result()

    def _wait_for_room(self, mailbox: BlockingMailbox, with_images: list[tuple[int, list[Choice]]]) -> None:
        """Until the pixels of these completions fit together. Those that finish are dropped from the list."""
        while sum(size for size, _ in with_images) > self._max_pixel_bytes:
            mailbox.wait_for_step()
            with_images[:] = [(size, own) for size, own in with_images if not all(each.finish_reason for each in own)]

    def _submit(
        self, mailbox: BlockingMailbox, completion: Completion, choices: list[Choice], files: list[bytes]
    ) -> None:
        images = [
            self._images.decode(file, span, completion.cache_salt)
            for file, span in zip(files, completion.image_spans, strict=True)
        ]
        for choice in choices:
            mailbox.submit(choice.request(images), choice.read)
