"""Run requests to their end on the caller's thread."""

from __future__ import annotations

import queue
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from quantserve.engine.messages import Logprobs, Output, Request, TokenEngine
from quantserve.sampling import Sampling
from quantserve.text.stream import TextStream
from quantserve.waiting import take


@dataclass
class Job:
    """A request, and its answer as it arrives."""

    prompt: Sequence[int]
    sampling: Sampling
    stream: TextStream | None = None
    forced_answer: Sequence[int] = ()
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
    outbox: queue.SimpleQueue[list[Output]] = queue.SimpleQueue()
    unfinished: dict[int, Job] = {}
    try:
        for job in jobs:
            request = Request(
                prompt=job.prompt,
                sampling=job.sampling,
                forced_answer=job.forced_answer,
                wants_distributions=job.wants_distributions,
            )
            unfinished[request.id] = job
            engine.submit(request, outbox.put)
        while unfinished:
            for output in take(outbox):
                if output.request_id in unfinished:
                    job = unfinished[output.request_id]
                    job.absorb(output)
                    if job.finish_reason:
                        del unfinished[output.request_id]
                        engine.cancel(output.request_id)
    finally:
        for request_id in unfinished:
            engine.cancel(request_id)
