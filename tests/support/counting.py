"""Replicas that count aloud and fail on cue, behind real sockets."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

from quantserve.api.errors import ApiError, model_not_found
from quantserve.api.features import own_features
from quantserve.api.options import ServerOptions
from quantserve.api.server import Server
from quantserve.errors import RankFailure
from quantserve.gateway.discovery import Endpoint
from quantserve_proto import inference_pb2 as pb
from tests.support.gateway import until

WHOLE = "0 1 2 3 4 5 "


@dataclass
class Counting:
    fingerprint: str = "same"
    vocabulary: str = "digits"
    adapters: dict[str, str] = field(default_factory=dict)  # with their fingerprints
    separator: str = " "  # by which a test tells who wrote a token
    death: Exception = field(default_factory=lambda: RankFailure("A rank died."))
    refusal: Exception | None = None
    dies_after: int | None = None  # deltas
    pauses_after: int | None = None
    go_on: asyncio.Event = field(default_factory=asyncio.Event)
    silent: bool = False
    max_model_len: int = 64
    features: list[str] = field(default_factory=own_features)
    token_seconds: float = 0
    requests: int = 0
    open: int = 0
    salts: list[bytes] = field(default_factory=list)
    priorities: list[int] = field(default_factory=list)
    key_priorities: list[int] = field(default_factory=list)

    async def relay(self, relayed, caller):
        self.requests += 1
        self.salts.append(relayed.cache_salt)
        self.priorities.append(relayed.request.priority)
        self.key_priorities.append(relayed.key_priority)
        if self.refusal:
            raise self.refusal
        fingerprint = self._fingerprint_of(relayed.request.model)
        if relayed.resume_state:
            begun_by, vocabulary = relayed.resume_state.decode().split()
            if begun_by != fingerprint and not (relayed.allow_other_weights and vocabulary == self.vocabulary):
                raise ApiError(409, "This replica holds another model.")
        self.open += 1
        try:
            start = pb.Start(id="id", fingerprint=fingerprint, resume_state=f"{fingerprint} {self.vocabulary}".encode())
            start.prompt_tokens = 1
            yield pb.GenerateEvent(start=start)
            request = relayed.request
            todo = [
                (token, choice)
                for token in range(request.max_tokens)
                for choice in range(request.n or 1)
                if token >= len(relayed.progress[choice].token_ids)
            ]
            for sent, (token, choice) in enumerate([*todo, (None, None)]):
                if sent == self.pauses_after:
                    await self.go_on.wait()
                if sent == self.dies_after:
                    raise self.death
                if token is not None:
                    await asyncio.sleep(self.token_seconds)
                    reason = "length" if token == request.max_tokens - 1 else ""
                    text = f"{token}{self.separator}"
                    delta = pb.Delta(choice=choice, text=text, token_ids=[token], finish_reason=reason)
                    yield pb.GenerateEvent(delta=delta)
            yield pb.GenerateEvent(usage=pb.Usage(prompt_tokens=1, completion_tokens=request.max_tokens))
        finally:
            self.open -= 1

    async def list_models(self, caller):
        if self.silent:
            await self.go_on.wait()
        return [
            pb.Model(
                name=name or "own",
                parent=name and "own",
                fingerprint=self._fingerprint_of(name),
                max_model_len=self.max_model_len,
                features=self.features,
            )
            for name in ("", *self.adapters)
        ]

    async def tokenize(self, request, caller):
        if self.refusal:
            raise self.refusal
        self._fingerprint_of(request.model)
        return pb.TokenizeResponse(token_ids=(request.model + request.prompt).encode())

    def _fingerprint_of(self, name):
        if name and name not in self.adapters:
            raise model_not_found(name)
        return self.adapters.get(name, self.fingerprint)


@asynccontextmanager
async def replicas(*backends):
    stacks = [AsyncExitStack() for _ in backends]
    try:
        endpoints = []
        for stack, backend in zip(stacks, backends, strict=True):
            server = Server(ServerOptions(port=0, grpc_port=0, api_key=("worker",)))
            await stack.enter_async_context(server)
            server.serve(backend)
            endpoints.append(Endpoint(str(len(endpoints)), f"127.0.0.1:{server.grpc_port}", "worker"))
        yield endpoints
    finally:
        await asyncio.gather(*(stack.aclose() for stack in stacks))  # uvicorn takes 0.2 s to stop


async def count(front, n=1, model="chat", prompt="Count"):
    texts = [""] * n
    stream = await front.openai.completions.create(model=model, prompt=prompt, max_tokens=6, n=n, stream=True)
    async for chunk in stream:
        assert chunk.model == model
        texts[chunk.choices[0].index] += chunk.choices[0].text
    return texts


async def begin(front, replica, **request):
    """A stream that `replica` has taken and paused."""
    answer = asyncio.create_task(count(front, **request))
    await until(lambda: replica.open and front.metric("time_to_first_token_seconds_count"))
    return answer
