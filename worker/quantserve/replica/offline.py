"""Run requests to their end on the caller's thread."""

from __future__ import annotations

import queue
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from quantserve.engine.request import Constraint, Logprobs, Output, Request, Sampling, TokenEngine
from quantserve.text.stream import TextStream
from quantserve.waiting import take


@dataclass
class Job:
    """A request, and its answer as it arrives."""

    prompt: Sequence[int]
    sampling: Sampling
    stream: TextStream | None = None
    constraint: Constraint | None = None
    wants_distributions: bool = False

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str = ""
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    distributions: Any = None

    def absorb(self, output: Output) -> None:
        if output.error is not None:
            raise output.error
        self.prompt_logprobs += output.prompt_logprobs or ()
        self.distributions = output.distributions
        self.finish_reason = output.finish_reason or ""
        for token in output.token_ids:
            self.token_ids.append(token)
            if self.stream is not None and token not in self.sampling.stop_token_ids:
                self.text += self.stream.push(token)
                if self.stream.stopped:
                    self.finish_reason = "stop"
                    return
        if self.finish_reason and self.stream is not None:
            self.text += self.stream.finish()


def run_jobs(engine: TokenEngine, jobs: Sequence[Job]) -> None:
    """Batch the jobs together. If one fails, or the caller is interrupted, all are cancelled."""
    outputs: queue.SimpleQueue[tuple[int, Output]] = queue.SimpleQueue()

    def deliver(index: int, output: Output) -> None:
        outputs.put((index, output))

    unfinished = {
        index: Request(
            job.prompt,
            job.sampling,
            partial(deliver, index),
            constraint=job.constraint,
            wants_distributions=job.wants_distributions,
        )
        for index, job in enumerate(jobs)
    }
    try:
        for request in unfinished.values():
            engine.submit(request)
        while unfinished:
            index, output = take(outputs)
            if index in unfinished:
                jobs[index].absorb(output)
                if jobs[index].finish_reason:
                    engine.cancel(unfinished.pop(index))
    finally:
        for request in unfinished.values():
            engine.cancel(request)
