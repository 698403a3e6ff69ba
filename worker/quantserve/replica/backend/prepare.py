"""Decides everything about a request before the engine sees it, and refuses a bad one."""

from __future__ import annotations

import dataclasses
import functools
import hmac
import json
import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from quantserve.api.limits import MAX_LOGPROBS
from quantserve.api.options import ChatOptions
from quantserve.errors import InvalidRequest
from quantserve.replica.backend.completion import Completion, check_token_ids
from quantserve.replica.backend.images import ImageReader
from quantserve.replica.backend.prompts import Prompts, check_characters, opens_turn, token_limit, true_unless_set
from quantserve.replica.backend.rules import token_rules
from quantserve.replica.backend.truncation import truncated
from quantserve.replica.variants import Variant
from quantserve.sampling import ANY_SEED, DEFAULTS, PARAMETERS, Sampling, random_seed
from quantserve.text.generation import GenerationDefaults, turn_end_ids
from quantserve.text.grammar import OWN_FORMS, answer_grammar
from quantserve.text.grammar_cache import Grammar
from quantserve.text.own_grammars import own_grammar
from quantserve.text.parser import Thinking
from quantserve.text.tools.format import Schema, Tools
from quantserve.text.tools.search import Enforced
from quantserve_proto import inference_pb2 as pb
from quantserve_proto.relay_pb2 import ResumeState

if TYPE_CHECKING:
    from quantserve.replica.replica import Replica

_MOST_MAKERS = 512  # so that those of replaced adapters do not pile up
_MAX_ECHOED_LOGPROBS = 1 << 20
_ANNOTATIONS = {"type", "title", "description", "$schema"}
# For a tool that nobody asked to have enforced. Even listing its properties would fix their order.
_ANY_ARGUMENTS = {"type": "object", "additionalProperties": True}

_SUPPRESSED = -1e6  # a finite bias, in case a grammar leaves no other token


class CompletionMaker:
    """Tokenizes and compiles grammars: call it off the event loop."""

    def __init__(
        self, replica: Replica, options: ChatOptions, generation: GenerationDefaults, variant: Variant
    ) -> None:
        vision = replica.plan.vision
        self.prompts = Prompts(replica.tokenizer, variant.template, options, vision.images.markup if vision else None)
        self.images = ImageReader(vision, replica.plan.model.unserved_tower, options)
        self._options = options
        self.variant = variant
        self._max_model_len = replica.engine.max_model_len
        self._vocab_size = replica.engine.vocab_size
        self._end_ids = generation.stop_token_ids | variant.end_ids
        self._chat_end_ids = self._end_ids | turn_end_ids(variant.template, replica.tokenizer)
        self._defaults = DEFAULTS | generation.sampling
        self._suppressed = {token: _SUPPRESSED for token in generation.suppressed_ids if token < self._vocab_size}
        self._grammars = replica.grammars

    def index_vocabulary(self) -> None:
        self._grammars.index_vocabulary(self._chat_end_ids)

    def make(
        self,
        request: pb.GenerateRequest,
        files: Sequence[bytes],
        *,
        resumed: ResumeState | None = None,
        cache_salt: bytes = b"",
    ) -> Completion:
        """`files` are the request's images, of which only the headers are read."""
        template_ids = (
            self._prompt_ids(request, has_images=bool(files)) if resumed is None else list(resumed.prompt_ids)
        )
        ids, image_spans = self.images.place(template_ids, files)
        self._check(request, ids)
        room = self._max_model_len - len(ids)
        state = resumed or self._new_state(request, template_ids, room)
        sampling = self._sampling(request, state.defaults)
        if resumed is None:
            self._check_new(request, ids, sampling.max_tokens)
        elif sampling.max_tokens > room:
            # It fitted the replica that began it. Here it goes on for as long as it can.
            sampling = dataclasses.replace(sampling, max_tokens=max(room, 0))

        is_chat = bool(request.messages)
        completion = Completion(
            id=state.id,
            n=request.n or 1,
            adapter=self.variant.adapter,
            priority=request.priority,
            cache_salt=_with_own_salt(cache_salt, request.cache_salt),
            resume_state=state.SerializeToString(),
            prompt_ids=ids,
            image_spans=image_spans,
            pixel_bytes=self.images.pixel_bytes(image_spans),
            sampling=sampling,
            is_chat=is_chat,
            opens_turn=is_chat and opens_turn(request),
            echo=self._prompt_text(request, ids) if request.echo else None,
            stop=list(request.stop),
            min_tokens=request.min_tokens,
            keeps_stop=request.include_stop_str_in_output,
            keeps_special_tokens=request.keep_special_tokens,
            thinking=self.prompts.thinking(request, ids) if self.prompts.parses_thoughts else Thinking.NO,
            thought_format=self.prompts.thought_format,
            tool_format=self.prompts.tool_format,
            tools=_callable_tools(request),
            earlier_call_ids=[call.id for message in request.messages for call in message.tool_calls],
            one_call=bool(request.tool_name) or not true_unless_set(request, "parallel_tool_calls"),
        )
        completion = self._with_grammar(completion, request)
        return dataclasses.replace(completion, rules=token_rules(request, completion, self.prompts, self._vocab_size))

    def _prompt_ids(self, request: pb.GenerateRequest, *, has_images: bool) -> list[int]:
        check_characters(request, self._max_model_len)
        if not request.HasField("truncate_prompt_tokens"):
            if len(request.token_ids) > self._max_model_len:  # before millions are copied and checked
                raise self._too_long(request, len(request.token_ids), request.max_tokens)
            return list(request.token_ids) or self.prompts.encode(request, self._max_model_len)
        if has_images:
            message = "truncate_prompt_tokens could cut through an image. Leave it out."
            raise InvalidRequest(message, "truncate_prompt_tokens")
        ids = list(request.token_ids) or self.prompts.encode(request, token_limit(request, self._max_model_len))
        return truncated(ids, request, self._max_model_len, self.prompts.tokenizer)

    def _new_state(self, request: pb.GenerateRequest, template_ids: list[int], room: int) -> ResumeState:
        """The prompt has one token for each image here, which the next replica widens again."""
        if request.HasField("logprobs"):
            room = min(room, MAX_LOGPROBS // ((request.n or 1) * (request.logprobs + 1)))
        defaults = dict(self._defaults)
        defaults["max_tokens"] = max(min(defaults.get("max_tokens", room), room), request.min_tokens, 1)
        defaults["seed"] = random_seed()
        return ResumeState(
            fingerprint=self.variant.fingerprint,
            vocabulary=self.variant.vocabulary,
            id=secrets.token_hex(12),
            prompt_ids=template_ids,
            defaults=pb.GenerateRequest(**defaults),
        )

    def _check(self, request: pb.GenerateRequest, ids: list[int]) -> None:
        """What every replica of this model would refuse."""
        if not ids:
            raise InvalidRequest("The prompt has no tokens.", "prompt")
        check_token_ids(ids, self._vocab_size, "prompt")
        check_token_ids(request.logit_bias, self._vocab_size, "logit_bias")
        check_token_ids(request.stop_token_ids, self._vocab_size, "stop_token_ids")
        reported = (request.n or 1) * len(ids) * (request.logprobs + 1)
        if request.echo and reported > _MAX_ECHOED_LOGPROBS:
            raise InvalidRequest(f"echo may report {_MAX_ECHOED_LOGPROBS} tokens at most. Lower logprobs or n.", "echo")
        if request.stop:
            self.prompts.need_tokenizer("stop")

    def _check_new(self, request: pb.GenerateRequest, ids: list[int], max_tokens: int) -> None:
        """What this replica's flags refuse to begin. They do not stop it from finishing another replica's answer."""
        if len(ids) + max_tokens > self._max_model_len:
            raise self._too_long(request, len(ids), max_tokens)
        model_decides = request.tools and request.tool_choice != "none" and not _must_call(request)
        if model_decides and not self._options.enable_auto_tool_choice:
            raise InvalidRequest("This server runs with --no-enable-auto-tool-choice. Set tool_choice.", "tool_choice")

    def _too_long(self, request: pb.GenerateRequest, prompt_tokens: int, max_tokens: int) -> InvalidRequest:
        return InvalidRequest(
            f"This model's maximum context length is {self._max_model_len} tokens, but the prompt has {prompt_tokens} "
            f"and the answer may take {max_tokens}. Shorten the prompt, send fewer or smaller images if it has "
            "any, or lower max_tokens.",
            "messages" if request.messages else "prompt",
            "context_length_exceeded",
        )

    def _sampling(self, request: pb.GenerateRequest, defaults: pb.GenerateRequest) -> Sampling:
        values = _fields_set(defaults) | _fields_set(request)
        if request.seed == ANY_SEED:
            values["seed"] = defaults.seed
        values.setdefault("max_tokens", self._max_model_len)
        stop_token_ids = frozenset(request.stop_token_ids)
        if not request.ignore_eos:
            stop_token_ids |= self._chat_end_ids if request.messages else self._end_ids
        logprobs = request.logprobs if request.HasField("logprobs") else None
        sampling = Sampling(
            **values,
            logit_bias=dict(request.logit_bias) | self._suppressed,
            stop_token_ids=stop_token_ids,
            logprobs=logprobs,
            prompt_logprobs=logprobs if request.echo else None,
        )
        return sampling.for_kernels(self._vocab_size)

    def _prompt_text(self, request: pb.GenerateRequest, ids: list[int]) -> str:
        is_as_sent = request.prompt and not request.HasField("truncate_prompt_tokens")
        if is_as_sent or self.prompts.tokenizer is None:
            return request.prompt
        return self.prompts.tokenizer.decode(ids, skip_special_tokens=False)

    def _with_grammar(self, completion: Completion, request: pb.GenerateRequest) -> Completion:
        for field, value in request.ListFields():
            if field.name in OWN_FORMS:
                lark = own_grammar(field.name, value, completion.thinking, completion.thought_format)
                return self._constrained(completion, lark, field.name, Enforced({}, answer=True))
        must_call = _must_call(request)
        enforced = {tool.name for tool in request.tools if tool.strict or must_call} & completion.tools.keys()
        if not (request.json_schema or enforced):
            return completion
        schema = json.loads(request.json_schema) if request.json_schema else None
        tools = {name: each if name in enforced else _ANY_ARGUMENTS for name, each in completion.tools.items()}
        lark = answer_grammar(
            completion.thinking,
            schema,
            self.prompts.tool_format,
            tools,
            must_call=must_call,
            one_call=completion.one_call,
            thought_format=completion.thought_format,
        )
        held = Enforced(tools, answer=schema is not None and not must_call)
        return self._constrained(completion, lark, "response_format" if held.answer else "tools", held)

    def _constrained(self, completion: Completion, lark: str, param: str, held: Enforced) -> Completion:
        grammar = Grammar(lark=lark, end_ids=self._chat_end_ids, param=param, cache_salt=completion.cache_salt)
        self._grammars.start(grammar)  # so that a bad one is refused before the answer begins
        # Nothing can follow a finished grammar, so its end token counts even under ignore_eos.
        stop_token_ids = completion.sampling.stop_token_ids | self._chat_end_ids
        sampling = dataclasses.replace(completion.sampling, stop_token_ids=stop_token_ids)
        return dataclasses.replace(completion, sampling=sampling, enforced=held, grammar=grammar)


class CompletionMakers:
    """One for each version of an adapter, made when it is first asked for."""

    def __init__(self, replica: Replica, options: ChatOptions, generation: GenerationDefaults) -> None:
        self._variants = replica.variants
        self.of = functools.lru_cache(_MOST_MAKERS)(functools.partial(CompletionMaker, replica, options, generation))

    def __getitem__(self, adapter: str | None) -> CompletionMaker:
        return self.of(self._variants[adapter])


def _with_own_salt(callers: bytes, own: str) -> bytes:
    """A request's salt divides its key's cache, and never leads out of it."""
    return hmac.digest(callers, b"request:" + own.encode(), "sha256") if own else callers


def _fields_set(message: pb.GenerateRequest) -> dict[str, Any]:
    """Of those for which a replica chooses a default."""
    names = (*PARAMETERS, "max_tokens", "seed")
    return {name: getattr(message, name) for name in names if message.HasField(name)}  # type: ignore[arg-type]


def _must_call(request: pb.GenerateRequest) -> bool:
    return request.tool_choice == "required" or bool(request.tool_name)


def _callable_tools(request: pb.GenerateRequest) -> Tools:
    if request.tool_choice == "none":
        return {}
    return {tool.name: _parameters(tool) for tool in request.tools if request.tool_name in ("", tool.name)}


def _parameters(tool: pb.Tool) -> Schema:
    schema = json.loads(tool.parameters_json or "{}") or {"properties": {}}
    if schema.get("properties") == {} and not any(schema[key] for key in schema.keys() - _ANNOTATIONS):
        schema.setdefault("additionalProperties", False)  # the usual way to say that it takes no arguments
    return schema
