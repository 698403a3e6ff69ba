"""The Python API."""

from __future__ import annotations

import dataclasses
import math
import operator
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

import torch

from quantserve.api.options import ChatOptions, ServerOptions
from quantserve.engine.messages import Request
from quantserve.errors import InvalidRequest, QuantServeError
from quantserve.options import make_options
from quantserve.replica.backend.completion import Completion, check_token_ids
from quantserve.replica.offline import run_completions, run_requests
from quantserve.replica.pooling.batch import run_prompts
from quantserve.replica.pooling.prompts import PoolingPrompts
from quantserve.replica.pooling.results import as_scores, as_vectors, check_task, choose_dimensions
from quantserve.replica.replica import Replica
from quantserve.replica.results import Generation
from quantserve.sampling import (
    ANY_SEED,
    CHOICES,
    LOGIT_BIAS,
    LOGPROBS,
    MAX_TOKENS,
    PARAMETERS,
    PRIORITY,
    Parameter,
    Sampling,
    random_seed,
)
from quantserve.settings import build
from quantserve.vllm_flags.carry import carry_over

if TYPE_CHECKING:
    from quantserve.replica.offline_chat import OfflineChat

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]

_QUEUE_FLAGS = ("max_queued_requests", "max_total_image_bytes")  # past these a server answers 429; a batch just waits
_CHAT_FLAGS = [each.name for each in dataclasses.fields(ChatOptions) if each.name not in _QUEUE_FLAGS]
_LIMIT_FLAGS = ("max_n", "max_schema_bytes", "max_json_depth")
_SEED = Parameter(kind=int, least=-math.inf, most=math.inf)  # no proto has to hold it, and torch's have 64 bits
# Beside PARAMETERS, these are the numbers that `generate` takes.
_NUMBERS = {"max_tokens": MAX_TOKENS, "n": CHOICES, "seed": _SEED, "logprobs": LOGPROBS, "priority": PRIORITY}
_DEFAULT_MAX_TOKENS = 16
_DIMENSIONS = Parameter(kind=int, least=1, most=math.inf)
_KEPT = Parameter(kind=int, least=-1, most=math.inf)


class Engine:
    """A model, loaded and verified. Keywords are the names of `quantserve serve`'s flags. Threads may share it."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        options = carry_over({"model": model, **options})
        self._chat_options = build(ChatOptions, _pop_flags(options, _CHAT_FLAGS), spell=str)
        self._limits = build(ServerOptions, _pop_flags(options, _LIMIT_FLAGS), spell=str)
        text_options = self._chat_options
        if text_options.own_sampling:  # only `chat` needs the model's sampling defaults to be usable
            text_options = dataclasses.replace(text_options, generation_config="vllm")
        self._replica = Replica(make_options(**options), text_options)
        self._close = weakref.finalize(self, self._replica.close)

    def score(self, prompt: Prompt, *, adapter: str | None = None) -> torch.Tensor:
        """float32 [tokens, vocabulary]: after each token, the log-probabilities of the next."""
        check_task(self._replica.plan, "generate")
        request = Request(
            prompt=self._token_ids(prompt),
            sampling=Sampling(max_tokens=0),
            wants_distributions=True,
            adapter=self._adapter(adapter),
        )
        (output,) = run_requests(self._replica.engine, [request])
        return torch.from_numpy(output.distributions)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        adapter: str | None = None,
        stop: str | Sequence[str] | None = None,
        stop_token_ids: Sequence[int] | None = None,
        ignore_eos: bool | None = False,
        logit_bias: Mapping[int, float] | None = None,
        **numbers: float | None,
    ) -> list[Generation]:
        """Continue each prompt, all in one batch. A prompt is text or token ids, and gets `n` results in a row.

        `numbers` are `max_tokens` (16), `n`, `seed`, `logprobs`, `priority` and the server's sampling parameters, such
        as `temperature`. The model's own sampling defaults do not apply.
        """
        check_task(self._replica.plan, "generate")
        values = _checked_numbers(numbers)
        n = values.pop("n", 1)
        priority = values.pop("priority", 0)
        seed = values.pop("seed", ANY_SEED)
        values.setdefault("max_tokens", _DEFAULT_MAX_TOKENS)
        values["logit_bias"] = self._logit_bias(logit_bias)
        values["stop_token_ids"] = self._stop_token_ids(stop_token_ids, ignore_eos, self._adapter(adapter))
        stop_strings = self._stop_strings(stop)
        engine = self._replica.engine
        completions = []
        for prompt in _each_prompt(prompts):
            sampling = Sampling(**values, seed=random_seed() if seed == ANY_SEED else seed)
            completion = Completion(
                n=n,
                adapter=self._adapter(adapter),
                priority=priority,
                prompt_ids=self._token_ids(prompt),
                sampling=sampling.for_kernels(engine.vocab_size),
                stop=stop_strings,
            )
            completions.append(completion)
        return [Generation.of(choice) for choice in run_completions(engine, self._replica.tokenizer, completions)]

    def chat(
        self, conversations: Messages | Sequence[Messages], *, adapter: str | None = None, **parameters: Any
    ) -> list[Generation]:
        """Answer each conversation, all in one batch. A conversation is a list of messages, and gets `n` results.

        Messages, parameters and defaults are those of /v1/chat/completions.
        """
        check_task(self._replica.plan, "generate")
        choices = self._chat.run(_each_conversation(conversations), parameters, self._adapter(adapter))
        return list(map(Generation.of, choices))

    def embed(
        self,
        texts: Prompt | Sequence[Prompt],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> torch.Tensor:
        """float32 [texts, dimensions]. The parameters are those of /v1/embeddings."""
        prompts = self._pooling_prompts("embed")
        if dimensions is not None:
            dimensions = int(_DIMENSIONS.checked("dimensions", dimensions))
        dimensions = choose_dimensions(self._replica.plan, dimensions)
        rule = "Each text must be a string, or a flat list of token ids."
        inputs = [
            _text(each, "texts") if isinstance(each, str) else _integers(each, "texts", rule)
            for each in _each_prompt(texts)
        ]
        prompt_name = None if prompt_name is None else _text(prompt_name, "prompt_name")
        encoded = list(prompts.of_inputs(inputs, prompt_name=prompt_name, keep=_kept(truncate_prompt_tokens)))
        if not encoded:
            return torch.empty(0, dimensions)
        return torch.from_numpy(as_vectors(run_prompts(self._replica.engine, encoded), prompts.settings, dimensions))

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        instruction: str = "",
        truncate_prompt_tokens: int | None = None,
    ) -> list[float]:
        """Each document's relevance, in the order given. The parameters are those of /v1/rerank."""
        prompts = self._pooling_prompts("rerank")
        pairs = prompts.of_pairs(
            _text(query, "query"),
            [_text(each, "documents") for each in _each_prompt(documents)],
            instruction=_text(instruction, "instruction"),
            keep=_kept(truncate_prompt_tokens),
        )
        encoded = list(pairs)
        return as_scores(run_prompts(self._replica.engine, encoded), prompts.settings).tolist() if encoded else []

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _chat(self) -> OfflineChat:
        """On first use, so that `generate` and `score` need neither the server's packages nor the model's defaults."""
        try:
            from quantserve.replica.offline_chat import OfflineChat
        except ModuleNotFoundError as error:
            raise QuantServeError(f"Engine.chat needs the package {error.name}. Install it.") from error
        return OfflineChat(self._replica, self._chat_options, self._limits)

    def _pooling_prompts(self, task: str) -> PoolingPrompts:
        check_task(self._replica.plan, task)
        assert self._replica.pooling_prompts is not None
        return self._replica.pooling_prompts

    def _adapter(self, name: Any) -> str | None:
        variants = self._replica.variants
        if name is not None and not (isinstance(name, str) and name in variants):
            known = f"Choose from {', '.join(variants.served):.400}." if variants.served else "Name it in lora_modules."
            raise InvalidRequest(f"There is no adapter {name!r:.200}. {known}", "adapter")
        return variants[name].adapter

    def _token_ids(self, prompt: Prompt) -> list[int]:
        if not isinstance(prompt, str):
            return _integers(prompt, "prompt", "A prompt must be text, or a flat list of token ids.")
        if self._replica.tokenizer is None:
            raise InvalidRequest("This model has no tokenizer files. Pass token ids, or tokenizer=.", "prompt")
        return self._replica.tokenizer.encode(_text(prompt, "prompt"))

    def _stop_strings(self, stop: Any) -> list[str]:
        if stop is None:
            return []
        stops = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
        if not all(isinstance(each, str) for each in stops):
            raise InvalidRequest(f"stop must be text, or a list of texts, not {stop!r:.200}.", "stop")
        if stops and self._replica.tokenizer is None:
            raise InvalidRequest("Stop strings need a tokenizer, and this model has none. Pass tokenizer=.", "stop")
        return stops

    def _stop_token_ids(self, given: Any, ignore_eos: Any, adapter: str | None) -> frozenset[int]:
        if not isinstance(ignore_eos, bool | None):
            raise InvalidRequest(f"ignore_eos must be True or False, not {ignore_eos!r:.200}.", "ignore_eos")
        ids: list[int] = []
        if given is not None:
            ids = _integers(given, "stop_token_ids", "stop_token_ids must be a list of token ids.")
        check_token_ids(ids, self._replica.engine.vocab_size, "stop_token_ids")
        if not ignore_eos:
            ids += self._replica.generation.stop_token_ids | self._replica.variants[adapter].end_ids
        return frozenset(ids)

    def _logit_bias(self, given: Any) -> dict[int, float]:
        if given is None:
            return {}
        rule = "logit_bias must map token ids to numbers."
        if not isinstance(given, Mapping):
            raise InvalidRequest(rule, "logit_bias")
        # JSON's keys are text, so that is how the server's clients write the ids.
        keys = [int(key) if isinstance(key, str) and key.isdecimal() else key for key in given]
        ids = _integers(keys, "logit_bias", rule)
        check_token_ids(ids, self._replica.engine.vocab_size, "logit_bias")
        biases = [LOGIT_BIAS.checked("logit_bias", bias) for bias in given.values()]
        return dict(zip(ids, biases, strict=True))


def _pop_flags(options: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    flags = {name: options.pop(name) for name in names if name in options}
    return {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in flags.items()}


def _checked_numbers(given: Mapping[str, Any]) -> dict[str, Any]:
    """None stands for the default."""
    known = _NUMBERS | PARAMETERS
    values = {}
    for name, value in given.items():
        if name not in known:
            raise InvalidRequest(f"generate has no parameter {name}. Its numbers are {', '.join(known)}.", name)
        if value is not None:
            values[name] = known[name].checked(name, value)
    return values


def _text(value: Any, param: str) -> str:
    if not isinstance(value, str):
        raise InvalidRequest(f"{param} takes text, not {value!r:.200}.", param)
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InvalidRequest(
            "The prompt holds half of a surrogate pair, which is not text. Remove it.", param
        ) from None
    return value


def _kept(tokens: Any) -> int | None:
    return None if tokens is None else int(_KEPT.checked("truncate_prompt_tokens", tokens))


def _integers(values: Any, param: str, rule: str) -> list[int]:
    try:
        return [operator.index(value) for value in values]
    except TypeError:
        raise InvalidRequest(rule, param) from None


def _each_prompt(prompts: Any) -> list[Any]:
    """One prompt or several, as a list of prompts. Tensors and arrays count as lists."""
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, str) or not isinstance(prompts, Iterable):
        return [prompts]
    prompts = list(prompts)
    is_one = bool(prompts) and isinstance(prompts[0], Integral)
    return [prompts] if is_one else prompts


def _each_conversation(conversations: Any) -> list[Any]:
    """One conversation or several, as a list of conversations."""
    if isinstance(conversations, str | Mapping) or not isinstance(conversations, Iterable):
        example = '[{"role": "user", "content": "Hello"}]'
        raise InvalidRequest(f"A conversation must be a list of messages, such as {example}.", "messages")
    conversations = list(conversations)
    is_one = bool(conversations) and isinstance(conversations[0], Mapping)
    return [conversations] if is_one else conversations
