"""The Python API."""

from __future__ import annotations

import operator
import os
import secrets
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import torch

from quantserve.errors import InvalidRequest, OptionError
from quantserve.options import make_options
from quantserve.replica.offline import Job, run_jobs
from quantserve.replica.replica import Replica
from quantserve.sampling import ANY_SEED, Sampling
from quantserve.settings import build, option
from quantserve.text.stream import TextStream

Prompt = str | Sequence[int]


@dataclass(frozen=True)
class Generation:
    text: str  # empty without a tokenizer
    token_ids: list[int]  # the token that ended it is included
    finish_reason: str  # stop or length


@dataclass(frozen=True)
class _Settings:
    max_tokens: int = option(16, "", minimum=1)
    temperature: float = option(1.0, "", minimum=0, maximum=1e6)
    top_p: float = option(1.0, "", minimum=0, maximum=1)
    top_k: int = option(0, "", minimum=-1)
    seed: int | None = option(None, "")
    stop: tuple[str, ...] = option((), "")
    ignore_eos: bool = option(False, "")


def _each(prompts: Any) -> list[Any]:
    """One prompt or several, as a list of prompts. Tensors and arrays count as lists."""
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    if isinstance(prompts, str) or not isinstance(prompts, Iterable):
        return [prompts]
    prompts = list(prompts)
    return [prompts] if prompts and isinstance(prompts[0], Integral) else prompts


class Engine:
    """A model, loaded and verified. Keywords are the names of `quantserve serve`'s flags. Threads may share it."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._replica = Replica(make_options(model, **options), own_sampling=False)
        self._close = weakref.finalize(self, self._replica.close)

    def score(self, prompt: Prompt) -> torch.Tensor:
        """float32 [tokens, vocabulary]: after each token, the log-probabilities of the next."""
        job = Job(self._token_ids(prompt), Sampling(max_tokens=0), wants_distributions=True)
        run_jobs(self._replica.engine, [job])
        return torch.from_numpy(job.distributions)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        max_tokens: int = 16,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
    ) -> list[Generation]:
        """Continue each prompt, all in one batch. A prompt is text or token ids."""
        given = dict(max_tokens=max_tokens, temperature=temperature, top_p=top_p, top_k=top_k, seed=seed)  # noqa: C408
        try:
            settings = build(_Settings, {**given, "stop": stop, "ignore_eos": ignore_eos}, spell=str)
        except OptionError as error:
            raise InvalidRequest(str(error)) from None
        if settings.stop and self._replica.tokenizer is None:
            raise InvalidRequest("Stop strings need a tokenizer, and this model has none. Pass tokenizer=.", "stop")
        jobs = [self._job(prompt, settings) for prompt in _each(prompts)]
        run_jobs(self._replica.engine, jobs)
        return [Generation(job.text, job.token_ids, job.finish_reason) for job in jobs]

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _job(self, prompt: Any, settings: _Settings) -> Job:
        ids, tokenizer = self._token_ids(prompt), self._replica.tokenizer
        sampling = Sampling(
            settings.max_tokens,
            secrets.randbits(63) if settings.seed in (None, ANY_SEED) else settings.seed,
            temperature=settings.temperature,
            top_k=max(settings.top_k, 0),
            top_p=settings.top_p,
            stop_token_ids=frozenset() if settings.ignore_eos else self._replica.generation.stop_token_ids,
        )
        return Job(ids, sampling, TextStream(tokenizer, ids, settings.stop) if tokenizer else None)

    def _token_ids(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            if self._replica.tokenizer is None:
                raise InvalidRequest("This model has no tokenizer files. Pass token ids, or tokenizer=.", "prompt")
            return self._replica.tokenizer.encode(prompt)
        try:
            return [operator.index(token) for token in prompt]
        except TypeError:
            raise InvalidRequest("A prompt must be text, or a flat list of token ids.", "prompt") from None
