"""Everything that is decided about a request before the engine sees it."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantserve.api.options import ChatOptions
from quantserve.engine.messages import Image
from quantserve.errors import InvalidRequest
from quantserve.replica.backend.images import ImageReader
from quantserve.replica.backend.prompts import Prompts, true_unless_set
from quantserve.sampling import ANY_SEED, Sampling
from quantserve.text.generation import load_generation_defaults, turn_end_ids
from quantserve.text.grammar import answer_grammar
from quantserve.text.grammar_cache import Grammar
from quantserve.text.parser import AnswerParser, Thinking
from quantserve.text.tools.beside_json import BesideJson
from quantserve.text.tools.format import Schema, ToolFormat, Tools
from quantserve_proto import inference_pb2 as pb
from quantserve_proto.relay_pb2 import ResumeState

if TYPE_CHECKING:
    from quantserve.replica.replica import Replica

_NEUTRAL: dict[str, Any] = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
_DECIDED = (*_NEUTRAL, "max_tokens", "seed")
_GREEDY_BELOW = 1e-5  # a smaller temperature or top_p leaves one token, and would underflow
_MAX_ECHOED_LOGPROBS = 1 << 20
_ANNOTATIONS = {"type", "title", "description", "$schema"}
# For a tool that nobody asked to have enforced. Even listing its properties would fix their order.
_ANY_ARGUMENTS = {"type": "object", "additionalProperties": True}


@dataclass(frozen=True)
class Job:
    request: pb.GenerateRequest
    state: ResumeState
    prompt_ids: list[int]
    images: Sequence[Image]
    sampling: Sampling  # of the first choice
    thinking: Thinking
    tool_format: ToolFormat
    tools: Tools  # those that may be called
    cache_salt: bytes
    grammar: Grammar | None = None

    @property
    def one_call(self) -> bool:
        return bool(self.request.tool_name) or not true_unless_set(self.request, "parallel_tool_calls")

    def new_parser(self, stop: Sequence[str]) -> AnswerParser | None:
        if self.thinking is Thinking.NO and not self.tools:
            return None
        return AnswerParser(self.thinking, self.tool_format, self.tools, self.one_call, stop)


class JobMaker:
    """Tokenizes, decodes images and compiles grammars: call it off the event loop."""

    def __init__(self, replica: Replica, options: ChatOptions) -> None:
        self.prompts = Prompts(replica.tokenizer, replica.template, replica.text_folder, options)
        self.images = ImageReader(replica.plan.vision, options, replica.engine.max_model_len)
        self._options = options
        self._fingerprint = replica.fingerprint
        self._max_model_len, self._vocab_size = replica.engine.max_model_len, replica.engine.vocab_size
        self._end_ids = replica.generation.stop_token_ids
        self._chat_end_ids = self._end_ids | turn_end_ids(self.prompts.template, replica.tokenizer)
        self._defaults = _NEUTRAL | _sampling_defaults(options, replica.generation.sampling)
        self._grammars = replica.grammars

    def make(
        self, request: pb.GenerateRequest, files: Sequence[bytes], resumed: ResumeState | None, cache_salt: bytes
    ) -> Job:
        ids = list(request.token_ids if resumed is None else resumed.prompt_ids)
        ids, images = self.images.place(ids or self.prompts.encode(request, self._max_model_len), files)
        state = resumed or self._decide(request, ids, images)
        settings = pb.GenerateRequest(**{name: getattr(state.defaults, name) for name in _DECIDED})
        settings.MergeFrom(request)
        if settings.seed == ANY_SEED:
            settings.seed = state.defaults.seed
        self._check(settings, ids)
        job = Job(
            request=request,
            state=state,
            prompt_ids=ids,
            images=[_salted(image, cache_salt) for image in images],
            sampling=self._sampling(settings),
            thinking=self.prompts.thinking(request, ids),
            tool_format=self.prompts.tool_format,
            tools=self._callable(request),
            cache_salt=cache_salt,
        )
        return self._constrained(job)

    def _decide(self, request: pb.GenerateRequest, ids: list[int], images: Sequence[Image]) -> ResumeState:
        room = max(self._max_model_len - len(ids), 1)
        defaults: dict[str, Any] = self._defaults | {"max_tokens": min(self._defaults.get("max_tokens", room), room)}
        narrow = list(ids)
        for image in reversed(images):  # the next replica widens them again
            del narrow[image.start + 1 : image.start + image.length]
        return ResumeState(
            fingerprint=self._fingerprint,
            id=secrets.token_hex(12),
            prompt_ids=narrow,
            defaults=pb.GenerateRequest(**defaults, seed=secrets.randbits(63)),
        )

    def _check(self, settings: pb.GenerateRequest, ids: list[int]) -> None:
        if not ids:
            raise InvalidRequest("The prompt has no tokens.", "prompt")
        if len(ids) + settings.max_tokens > self._max_model_len:
            raise InvalidRequest(
                f"This model's maximum context length is {self._max_model_len} tokens, but the prompt has {len(ids)} "
                f"and the answer may take {settings.max_tokens}. Shorten the prompt, or lower max_tokens.",
                "messages" if settings.messages else "prompt",
                "context_length_exceeded",
            )
        if settings.echo and (settings.n or 1) * len(ids) * (settings.logprobs + 1) > _MAX_ECHOED_LOGPROBS:
            raise InvalidRequest(f"echo may report {_MAX_ECHOED_LOGPROBS} tokens at most. Lower logprobs or n.", "echo")
        named = {"prompt": ids, "logit_bias": settings.logit_bias, "stop_token_ids": settings.stop_token_ids}
        for param, tokens in named.items():
            check_token_ids(tokens, self._vocab_size, param)
        if settings.stop:
            self.prompts.need_tokenizer("stop")

    def _sampling(self, settings: pb.GenerateRequest) -> Sampling:
        is_greedy = min(settings.temperature, settings.top_p) < _GREEDY_BELOW
        logprobs = min(settings.logprobs, self._vocab_size) if settings.HasField("logprobs") else None
        end_ids = self._chat_end_ids if settings.messages else self._end_ids
        return Sampling(
            max_tokens=settings.max_tokens,
            seed=settings.seed % 2**63,
            temperature=0.0 if is_greedy else settings.temperature,
            top_k=settings.top_k if settings.top_k < self._vocab_size else 0,
            top_p=1.0 if is_greedy else settings.top_p,
            min_p=settings.min_p,
            presence_penalty=settings.presence_penalty,
            frequency_penalty=settings.frequency_penalty,
            repetition_penalty=settings.repetition_penalty,
            logit_bias=dict(settings.logit_bias),
            stop_token_ids=frozenset(settings.stop_token_ids).union(() if settings.ignore_eos else end_ids),
            logprobs=logprobs,
            prompt_logprobs=logprobs if settings.echo else None,
        )

    def _callable(self, request: pb.GenerateRequest) -> Tools:
        if request.tool_choice == "none":
            return {}
        if request.tools and not _must_call(request) and not self._options.enable_auto_tool_choice:
            raise InvalidRequest("This server runs with --no-enable-auto-tool-choice. Set tool_choice.", "tool_choice")
        return {tool.name: _parameters(tool) for tool in request.tools if request.tool_name in ("", tool.name)}

    def _constrained(self, job: Job) -> Job:
        request = job.request
        must_call = _must_call(request)
        enforced = {tool.name for tool in request.tools if tool.strict or must_call} & job.tools.keys()
        if not (request.json_schema or enforced):
            return job
        schema = json.loads(request.json_schema) if request.json_schema else None
        param = "tools" if must_call or schema is None else "response_format"
        tools = {name: each if name in enforced else _ANY_ARGUMENTS for name, each in job.tools.items()}
        lark = answer_grammar(job.thinking, schema, job.tool_format, tools, must_call=must_call, one_call=job.one_call)
        # Nothing can follow a finished grammar, so its end token counts even under ignore_eos.
        sampling = dataclasses.replace(job.sampling, stop_token_ids=job.sampling.stop_token_ids | self._chat_end_ids)
        grammar = Grammar(lark=lark, param=param, cache_salt=job.cache_salt)
        self._grammars.start(grammar)  # so that a bad one is refused before the answer begins
        tool_format = job.tool_format if schema is None or must_call else BesideJson(job.tool_format, tools)
        return dataclasses.replace(job, sampling=sampling, tool_format=tool_format, grammar=grammar)


def check_token_ids(tokens: Any, vocab_size: int, param: str) -> None:
    if (highest := max(tokens, default=0)) >= vocab_size:
        raise InvalidRequest(f"{param} has the token id {highest}, but the vocabulary ends at {vocab_size - 1}.", param)


def _salted(image: Image, cache_salt: bytes) -> Image:
    """The ranks reuse an encoded image by its digest, and the time saved would tell one key what another sent."""
    return dataclasses.replace(image, digest=hashlib.sha256(cache_salt + image.digest).digest())


def _must_call(request: pb.GenerateRequest) -> bool:
    return request.tool_choice == "required" or bool(request.tool_name)


def _parameters(tool: pb.Tool) -> Schema:
    schema = json.loads(tool.parameters_json or "{}") or {"properties": {}}
    if schema.get("properties") == {} and not any(schema[key] for key in schema.keys() - _ANNOTATIONS):
        schema.setdefault("additionalProperties", False)  # the usual way to say that it takes no arguments
    return schema


def _sampling_defaults(options: ChatOptions, own: dict[str, Any]) -> dict[str, Any]:
    if options.own_sampling:
        return own
    if options.generation_config == "vllm":
        return {}
    return load_generation_defaults(Path(options.generation_config), None).sampling
