"""The ranks' side of speculative decoding. Both drafters page their caches by the target's block tables."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from quantserve.engine.forward import Forward
from quantserve.engine.inputs import upload
from quantserve.engine.messages import Image
from quantserve.engine.sampler import sampling_rows
from quantserve.engine.step import NO_PIXELS, Capacity, Work
from quantserve_kernels.ops import Ops


class Drafter(ABC):
    def __init__(self, forward: Forward, ops: Ops, capacity: Capacity, vocab_size: int) -> None:
        self.forward = forward
        self._ops = ops
        self._capacity = capacity
        self._vocab_size = vocab_size  # the target's: the two may be padded differently

    def follow(self, works: Sequence[Work], hidden: Tensor, sampled: Tensor | None) -> None:  # noqa: B027
        """See a step of the target."""

    def draft(self, works: Sequence[Work], length: int) -> list[list[int]]:
        """`length` tokens after each work's, drawn with the noise that the target will use."""
        hidden = self._last_hidden(works)
        rows = [replace(work, tokens=[0], start=work.start + work.rows - 1) for work in works]
        drafts = []
        while True:
            logits = self.forward.model.logits(hidden)[:, : self._vocab_size].contiguous()
            drafts.append(self._ops.sample(logits, sampling_rows(rows, self._ops.device)).clamp(min=0))
            if len(drafts) == length:
                return torch.stack(drafts, 1).tolist()
            for row in rows:
                # Guesses go to a spare state slot, so that slot 0 keeps the state after the known tokens.
                row.start, row.state, row.new_state = row.start + 1, row.new_state, 1
            hidden = self._extend(rows, drafts[-1], hidden)

    @abstractmethod
    def _last_hidden(self, works: Sequence[Work]) -> Tensor:
        """For each work, the hidden state that predicts the token after its last."""

    @abstractmethod
    def _extend(self, rows: Sequence[Work], tokens: Tensor, hidden: Tensor) -> Tensor:
        """The same, once `tokens` stand at these rows."""


class ModelDrafter(Drafter):
    def _last_hidden(self, works: Sequence[Work]) -> Tensor:
        room = self._capacity.step_tokens // len(works)
        tails = []
        for work in works:
            behind = max(0, work.rows - room)
            for first in range(0, behind, self._capacity.step_tokens):
                tokens = work.tokens[first : min(first + self._capacity.step_tokens, behind)]
                self.forward.run([replace(work, tokens=tokens, start=work.start + first)])
            tails.append(replace(work, tokens=work.tokens[behind:], start=work.start + behind))
        last_rows = torch.tensor([work.rows for work in tails]).cumsum(0) - 1
        return self._ops.take_rows(self.forward.run(tails), upload(last_rows, torch.int32, self._ops.device))

    def _extend(self, rows: Sequence[Work], tokens: Tensor, hidden: Tensor) -> Tensor:
        return self.forward.run(rows, tokens=tokens)


class MtpDrafter(Drafter):
    """At position t the head reads the target's hidden state and token t + 1, and predicts token t + 2."""

    def __init__(self, forward: Forward, ops: Ops, capacity: Capacity, vocab_size: int) -> None:
        super().__init__(forward, ops, capacity, vocab_size)
        self._outputs: dict[int, tuple[int, Tensor]] = {}  # by seat: a position, and the outputs from there on
        self._images: dict[int, list[Image]] = {}

    def follow(self, works: Sequence[Work], hidden: Tensor, sampled: Tensor | None) -> None:
        samples = iter(sampled.clamp(min=0).tolist() if sampled is not None else ())
        shifted = []
        for work in works:
            last = [next(samples) for _ in range(work.samples)] or [work.following or 0]
            shifted.append(replace(work, tokens=work.tokens[1 : work.rows - len(last) + 1] + last))
        self.forward.hidden_input(len(hidden)).copy_(hidden)
        outputs = self.forward.run(shifted).split([work.rows for work in works])
        for work, output in zip(works, outputs, strict=True):
            kept = work.samples or 1
            self._outputs[work.seat] = work.start + work.rows - kept, output[-kept:].clone()
            self._images[work.seat] = [replace(image, pixels=NO_PIXELS) for image in work.images]

    def _last_hidden(self, works: Sequence[Work]) -> Tensor:
        held = [self._outputs[work.seat] for work in works]
        return torch.stack([rows[work.start - 1 - first] for work, (first, rows) in zip(works, held, strict=True)])

    def _extend(self, rows: Sequence[Work], tokens: Tensor, hidden: Tensor) -> Tensor:
        self.forward.hidden_input(len(rows)).copy_(hidden)
        behind = [replace(row, start=row.start - 1, images=self._images[row.seat]) for row in rows]
        return self.forward.run(behind, tokens=tokens)
