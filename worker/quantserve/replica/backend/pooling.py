"""A replica's answers to Embed and Rerank."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from quantserve.api.backend import Caller
from quantserve.api.errors import ApiError
from quantserve.engine.messages import Output, Request
from quantserve.replica.backend.mailbox import Mailbox
from quantserve.replica.backend.metrics import Stopwatch
from quantserve.replica.pooling.batch import Batch
from quantserve.replica.pooling.prompts import PoolingPrompts, Prompt
from quantserve.replica.pooling.results import as_scores, as_vectors, choose_dimensions
from quantserve_proto import inference_pb2 as pb

if TYPE_CHECKING:
    from quantserve.plan import Plan

MOST_TOKENS = 1 << 22  # of one request. A query counts once for each document, so the body's size is no bound


def embed_prompts(request: pb.EmbedRequest, plan: Plan, prompts: PoolingPrompts) -> list[Prompt]:
    _dimensions(request, plan)
    return _gathered(
        prompts.of_inputs(
            [each.token_ids or each.text for each in request.inputs],
            prompt_name=request.prompt_name if request.HasField("prompt_name") else None,
            keep=_kept(request),
            side=request.truncation_side or "right",
            from_client=True,
        )
    )


def rerank_prompts(request: pb.RerankRequest, plan: Plan, prompts: PoolingPrompts) -> list[Prompt]:
    return _gathered(
        prompts.of_pairs(
            request.query,
            list(request.documents),
            instruction=request.instruction,
            keep=_kept(request),
            document_tokens=request.max_tokens_per_doc or None,
        )
    )


def embed_response(request: pb.EmbedRequest, plan: Plan, pooled: np.ndarray) -> pb.EmbedResponse:
    assert plan.pooling is not None
    response = pb.EmbedResponse()
    for vector in as_vectors(pooled, plan.pooling, _dimensions(request, plan)):
        response.embeddings.add().values.extend(vector.tolist())
    return response


def rerank_response(request: pb.RerankRequest, plan: Plan, pooled: np.ndarray) -> pb.RerankResponse:
    assert plan.pooling is not None
    scores = as_scores(pooled, plan.pooling).tolist()
    order = np.argsort(-pooled[:, 0], kind="stable")[: request.top_n or None].tolist()
    return pb.RerankResponse(results=[pb.RerankResult(index=index, relevance_score=scores[index]) for index in order])


class TimedBatch(Batch):
    """Each prompt counts in the metrics as a request."""

    def __init__(
        self, mailbox: Mailbox, prompts: list[Prompt], caller: Caller, priority: int, stopwatch: Stopwatch
    ) -> None:
        self._prompts = prompts
        self._stopwatch = stopwatch
        self._ended = asyncio.Event()
        make_request = partial(
            Request,
            group=id(self),
            priority=priority,
            tenant=caller.tenant,
            tenant_priority=caller.priority,
            cache_salt=caller.cache_salt,
        )
        super().__init__(mailbox, prompts, make_request=make_request, on_output=self._time, on_end=self._ended.set)

    async def run(self) -> np.ndarray:
        try:
            self.start()
            await self._ended.wait()
        finally:
            self.cancel()
            self._stopwatch.break_off("error" if self.error else "abort", self.left)
        return self.result()

    def _time(self, index: int, output: Output) -> None:
        tokens = len(self._prompts[index].ids)
        self._stopwatch.step(index, output.scheduled_at, tokens, new_tokens=0)
        self._stopwatch.finish(index, "stop", tokens)


def _dimensions(request: pb.EmbedRequest, plan: Plan) -> int:
    return choose_dimensions(plan, request.dimensions if request.HasField("dimensions") else None)


def _kept(request: pb.EmbedRequest | pb.RerankRequest) -> int | None:
    return request.truncate_prompt_tokens if request.HasField("truncate_prompt_tokens") else None


def _gathered(prompts: Iterable[Prompt]) -> list[Prompt]:
    gathered = []
    tokens = 0
    for prompt in prompts:
        tokens += len(prompt.ids)
        if tokens > MOST_TOKENS:
            raise ApiError(413, f"The request has more than {MOST_TOKENS} tokens. Split it.", code="request_too_large")
        gathered.append(prompt)
    return gathered
