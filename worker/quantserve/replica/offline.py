"""Run requests to their end on the caller's thread, in one batch. If one fails, or on Ctrl-C, all are cancelled."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from quantserve.engine.messages import Output, Request, TokenEngine
from quantserve.replica.backend.choice import Choice
from quantserve.replica.backend.completion import Completion
from quantserve.replica.backend.mailbox import BlockingMailbox
from quantserve.text.tokenizer import Tokenizer


def run_requests(engine: TokenEngine, requests: Sequence[Request]) -> list[Output]:
    """Each request's outputs, joined into one."""
    joined = [Output(request.id) for request in requests]
    with BlockingMailbox(engine) as mailbox:
        for request, whole in zip(requests, joined, strict=True):
            mailbox.submit(request, partial(_join, whole))
        mailbox.wait_for_all()
    return joined


def run_completions(
    engine: TokenEngine, tokenizer: Tokenizer | None, completions: Sequence[Completion]
) -> list[Choice]:
    """The finished choices of each completion in turn."""
    choices = [Choice(completion, index, tokenizer) for completion in completions for index in range(completion.n)]
    requests = [choice.request() for choice in choices]
    with BlockingMailbox(engine) as mailbox:
        for request, choice in zip(requests, choices, strict=True):
            mailbox.submit(request, choice.read)
        mailbox.wait_for_all()
    return choices


def _join(whole: Output, output: Output) -> bool:
    if output.error is not None:
        raise output.error
    whole.token_ids += output.token_ids
    whole.prompt_logprobs = whole.prompt_logprobs or output.prompt_logprobs
    whole.distributions = output.distributions
    whole.finish_reason = output.finish_reason
    return output.finish_reason is not None
