"""Run many prompts through the engine, and gather what it pools."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from quantserve.engine.messages import Output, Request, TokenEngine
from quantserve.errors import QuantServeError
from quantserve.replica.backend.mailbox import BlockingMailbox, Mailbox
from quantserve.replica.pooling.prompts import Prompt
from quantserve.sampling import Sampling

_AT_ONCE = 256  # enough to fill the steps. Any more would only lengthen the queue that others wait in
_NO_ANSWER = Sampling(max_tokens=0)

MakeRequest = Callable[..., Request]


class Batch:
    """`on_end` is called once, with all its results or with its first error."""

    def __init__(
        self,
        mailbox: Mailbox,
        prompts: Sequence[Prompt],
        *,
        make_request: MakeRequest = Request,
        on_output: Callable[[int, Output], None] = lambda index, output: None,
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        self._mailbox = mailbox
        self._make_request = make_request
        self._on_output = on_output
        self._on_end = on_end
        self._waiting = enumerate(prompts)
        self._running: set[int] = set()
        self._pooled: dict[int, np.ndarray] = {}
        self._count = len(prompts)
        self.error: QuantServeError | None = None

    @property
    def unfinished(self) -> int:
        """Of the replica's queue, it takes one place."""
        return 1

    @property
    def left(self) -> int:
        return self._count - len(self._pooled)

    def start(self) -> None:
        for _ in range(_AT_ONCE):
            self._submit_next()

    def cancel(self) -> None:
        self._waiting = enumerate(())
        while self._running:
            self._mailbox.cancel(self._running.pop())

    def result(self) -> np.ndarray:
        """float32 [prompts, width]."""
        if self.error is not None:
            raise self.error
        return np.stack([self._pooled[index] for index in range(self._count)])

    def _submit_next(self) -> None:
        if (following := next(self._waiting, None)) is None:
            return
        index, prompt = following
        request = self._make_request(prompt=prompt.ids, pooling=prompt.pooling, sampling=_NO_ANSWER)
        self._running.add(request.id)
        self._mailbox.submit(request, partial(self._read, index))

    def _read(self, index: int, output: Output) -> bool:
        self._running.discard(output.request_id)
        try:
            if output.error is not None:
                raise output.error
            assert output.pooled is not None
            self._pooled[index] = output.pooled
            self._on_output(index, output)
            self._submit_next()
        except QuantServeError as error:
            self.error = error
            self.cancel()
        if not self._running:
            self._on_end()
        return True


def run_prompts(engine: TokenEngine, prompts: Sequence[Prompt]) -> np.ndarray:
    """On the caller's thread."""
    with BlockingMailbox(engine) as mailbox:
        batch = Batch(mailbox, prompts)
        batch.start()
        mailbox.wait_for_all()
    return batch.result()
