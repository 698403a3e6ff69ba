"""An answer as blocks in order: reasoning, text and calls. Responses and Messages both reply in this shape."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from quantserve.api.backend import Events
from quantserve.api.http.answering import Question, Reply
from quantserve.api.http.framing import Json, named_event
from quantserve_proto import inference_pb2 as pb

Kind = Literal["reasoning", "text", "call"]


@dataclass(kw_only=True)
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)


class BlockReply(Reply):
    """A dialect says what the events are when a block opens, grows and closes."""

    def __init__(self, question: Question, start: pb.Start, streams: Sequence[Events]) -> None:
        super().__init__(question, start, streams)
        self.blocks: list[Block] = []
        self.finish_reason = ""
        self.stop_string = ""

    def delta_events(self, index: int, delta: pb.Delta) -> bytes:
        return self.frame(list(self._add(delta)))

    def collect(self, index: int, delta: pb.Delta) -> None:
        list(self._add(delta))

    def frame(self, events: list[Json]) -> bytes:
        return b"".join(map(named_event, events))

    def _add(self, delta: pb.Delta) -> Iterator[Json]:
        if delta.reasoning:
            yield from self._write("reasoning", delta.reasoning)
        for call in delta.tool_calls:
            if not call.id:
                yield from self._write("call", call.arguments_json)
        if delta.text:
            yield from self._write("text", delta.text)
        for call in delta.tool_calls:
            if call.id:
                yield from self._open("call", call.id, call.name)
                yield from self._write("call", call.arguments_json)
        if delta.finish_reason:
            yield from self._finish(delta)

    def _write(self, kind: Kind, text: str) -> Iterator[Json]:
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._open(kind)
        if text:
            self.blocks[-1].pieces.append(text)
            yield from self.grown(self.blocks[-1], text)

    def _open(self, kind: Kind, call_id: str = "", name: str = "") -> Iterator[Json]:
        if self.blocks:
            yield from self.closed(self.blocks[-1])
        self.blocks.append(Block(index=len(self.blocks), kind=kind, call_id=call_id, name=name))
        yield from self.opened(self.blocks[-1])

    def _finish(self, delta: pb.Delta) -> Iterator[Json]:
        if delta.finish_reason != "length" and all(block.kind == "reasoning" for block in self.blocks):
            yield from self._open("text")  # clients expect one, even if it is empty
        self.finish_reason = delta.finish_reason
        self.stop_string = delta.stop_string
        if self.blocks:
            yield from self.closed(self.blocks[-1])

    @abstractmethod
    def opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def grown(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> list[Json]: ...
