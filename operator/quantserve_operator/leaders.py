"""What the operator asks of a replica's leader.

A model's author chooses its image, which must not be able to send the operator elsewhere or fill its memory.
"""

from __future__ import annotations

import asyncio
import logging
import math

import aiohttp
from pydantic import BaseModel, Field

from quantserve_operator.decision.observed import Report
from quantserve_operator.scaling import pod_url

log = logging.getLogger(__name__)

_REPLY_BYTES = 1 << 20
_SCORING_TIME = aiohttp.ClientTimeout(total=600, sock_connect=3)  # a passage waits its turn among the users' requests


class ScoringError(Exception):
    """Its message is for the model's status."""


class _Logprobs(BaseModel):
    token_logprobs: list[float | None] = Field(min_length=1)


class _Choice(BaseModel):
    logprobs: _Logprobs


class _Completion(BaseModel):
    choices: tuple[_Choice]


async def fetch_report(http: aiohttp.ClientSession, host: str, port: int) -> Report | None:
    try:
        async with http.get(pod_url(host, port, "/internal/status"), allow_redirects=False) as response:
            return Report.model_validate_json(await _read(response))
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        log.warning("The leader at %s gave no report: %r", host, error)
        return None


async def fetch_bits(http: aiohttp.ClientSession, host: str, port: int, *, key: str, model: str, prompt: str) -> float:
    """What the prompt costs after its first token. The request is one that every release answers."""
    request = {"model": model, "prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 1}
    try:
        async with http.post(
            pod_url(host, port, "/v1/completions"),
            json=request,
            headers={"Authorization": f"Bearer {key}"},
            timeout=_SCORING_TIME,
            allow_redirects=False,
            raise_for_status=False,
        ) as response:
            reply = await _read(response)
    except (aiohttp.ClientError, TimeoutError) as error:
        raise ScoringError(f"Its replica does not answer the operator ({type(error).__name__}).") from None
    if response.status != 200:
        raise ScoringError(f"Its replica answers {response.status}: {reply[:400].decode(errors='replace')}")

    try:
        logprobs = _Completion.model_validate_json(reply).choices[0].logprobs.token_logprobs[1:]
    except ValueError:
        raise ScoringError("Its replica's answer has no log-probabilities.") from None
    bits = -sum(math.nan if logprob is None else logprob for logprob in logprobs) / math.log(2)
    if not math.isfinite(bits):
        raise ScoringError("Its replica's log-probabilities are not finite.")
    return bits


async def _read(response: aiohttp.ClientResponse) -> bytes:
    try:
        return await response.content.readexactly(_REPLY_BYTES)
    except asyncio.IncompleteReadError as whole:
        return whole.partial
