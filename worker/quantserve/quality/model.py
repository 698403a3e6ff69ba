"""A checkpoint to measure or to quantize, with its tokenizer."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from quantserve.errors import CheckpointError, OptionError
from quantserve.formats.on_load import SCHEMES
from quantserve.options import EngineOptions, TextOptions
from quantserve.plan import Plan
from quantserve.plan.verdict import judge
from quantserve.quality.passages import Passages
from quantserve.text.template import ChatTemplate
from quantserve.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_SAMPLE = "The 1,024 weights weren't rounded:\n\n    scale = max(abs(w)) / 7  # naïve, 简单"


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str
    options: EngineOptions  # as given. For an adapter, the plan's name its base
    plan: Plan
    tokenizer: Tokenizer | None
    template: ChatTemplate | None

    def needed_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise OptionError(f"{self.name} has no tokenizer files, so it can read no text. Name one with --tokenizer.")
        return self.tokenizer


def open_model(options: EngineOptions, name: str | None = None) -> Model:
    """From headers alone: no weight is downloaded."""
    plan, text = judge(options, TextOptions(generation_config="vllm"))
    plan.raise_problems()
    if plan.pooling:
        cause = f"{name or options.model} {plan.task}s, but this command takes a model that generates text."
        raise OptionError(f"{cause} To quantize it, serve it with --quantization int8.")
    for warning in plan.warnings:
        log.warning("%s", warning.message)
    assert text is not None
    adapter = text.adapters.get(options.model)
    template = (adapter and adapter.template) or text.template
    return Model(name=name or options.model, options=options, plan=plan, tokenizer=text.tokenizer, template=template)


def is_scheme(name: str) -> bool:
    return name.lower() in SCHEMES


def check_passages(model: Model, passages: Passages) -> None:
    longest = max(len(passage.ids) for passage in passages)
    if longest > model.plan.max_model_len:
        cause = f"{model.name} takes {model.plan.max_model_len} tokens at most, and a chat has {longest}."
        raise OptionError(f"{cause} Shorten it.")
    highest = max(max(passage.ids) for passage in passages)
    if highest >= model.plan.vocab_size:
        cause = f"The text has token {highest}, but {model.name} has only {model.plan.vocab_size}."
        raise CheckpointError.of("tokenizer_mismatch", f"{cause} Name the right tokenizer with --tokenizer.")


def check_same_tokens(baseline: Model, candidate: Model) -> None:
    if difference := _token_difference(baseline, candidate):
        message = (
            f"{candidate.name} has another tokenizer than {baseline.name}: {difference}. "
            "KL compares the probabilities of the same tokens, so give a quantization of the baseline."
        )
        raise CheckpointError.of("tokenizer_mismatch", message)


def _token_difference(baseline: Model, candidate: Model) -> str | None:
    """Padding and the names of special tokens may differ, since converters change those."""
    ours = baseline.needed_tokenizer()
    theirs = candidate.tokenizer
    size = baseline.plan.vocab_size
    if candidate.plan.vocab_size != size and (theirs is None or candidate.plan.vocab_size <= ours.last_ordinary_id):
        return f"it has {candidate.plan.vocab_size} tokens, and the baseline {size}"
    if theirs is None:
        return None
    added = {*ours.added.values(), *theirs.added.values()}
    for token in range(max(ours.last_ordinary_id, theirs.last_ordinary_id) + 1):
        if token in added or ours.token_name(token) == theirs.token_name(token):
            continue
        if ours.token_bytes(token) != theirs.token_bytes(token):
            return f"token {token} is {theirs.token_name(token)!r} there and {ours.token_name(token)!r} in the baseline"
    if ours.encode(_SAMPLE, add_special_tokens=False) != theirs.encode(_SAMPLE, add_special_tokens=False):
        return "it cuts the same text into other tokens"
    return None
