"""Whether a model can be served, as far as that is known without its weights. `inspect` and `serve` both ask here."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from quantserve.checkpoint import side_files
from quantserve.checkpoint.overrides import language_keys
from quantserve.errors import CheckpointError, InvalidRequest, OptionError, Problem
from quantserve.options import Check, EngineOptions, TextOptions
from quantserve.plan.adapter_text import AdapterText, load_adapter_texts
from quantserve.plan.make import make_plan
from quantserve.plan.plan import Plan
from quantserve.plan.tokenizer_choice import choose_tokenizer, model_keys
from quantserve.text.generation import GENERATION_KEYS, GenerationDefaults, load_generation_defaults
from quantserve.text.gguf.keys import TextKeys
from quantserve.text.input_tokenizer import InputTokenizer, load_input_tokenizer
from quantserve.text.rerank_template import choose_rerank_template
from quantserve.text.template import ChatTemplate, load_chat_template
from quantserve.text.tokenizer import Tokenizer

_GREETING = ({"role": "user", "content": "Hi"},)


@dataclass(frozen=True, kw_only=True)
class TextFiles:
    generation_source: Path | TextKeys  # the model's folder, or a GGUF's keys
    tokenizer_folder: Path
    tokenizer: Tokenizer | None
    template: ChatTemplate | None
    adapters: dict[str, AdapterText]
    generation: GenerationDefaults
    input_tokenizer: InputTokenizer | None = None


def judge(options: EngineOptions, text_options: TextOptions) -> tuple[Plan, TextFiles | None]:
    """Every fault ends in the plan's `problems`. The text files are None only if there is one."""
    plan = make_plan(options)
    if plan.opened is None:
        return plan, None
    _check_overrides(plan)
    text = None
    with _noting(plan):
        text = _load_text(plan, text_options)
    if text is not None and plan.described is not None:
        _check_tokenizer(plan, text.tokenizer)
        if plan.pooling is None:
            _try_template(plan, text.template, text_options)
        for number, check in enumerate(options.verify_checks, 1):
            _try_check(plan, text, number, check)
    return plan, text


@contextmanager
def _noting(plan: Plan) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        plan.problems += [problem for problem in error.problems if problem not in plan.problems]
    except OptionError as error:
        plan.problems.append(Problem("invalid_option", str(error)))


def _check_overrides(plan: Plan) -> None:
    """Sampling defaults and end ids are read from the files as they were saved."""
    for key in language_keys(plan.options.hf_overrides or {}):
        if key in GENERATION_KEYS:
            message = f"--hf-overrides cannot change {key}. Say it with --override-generation-config."
            plan.problems.append(Problem("invalid_option", message))


def _load_text(plan: Plan, options: TextOptions) -> TextFiles:
    choice = choose_tokenizer(plan)
    tokenizer = choice.tokenizer
    if choice.mismatch:
        _fails_verification(plan, choice.mismatch)
    template = None
    with _noting(plan):
        template = load_chat_template(choice.template_folder, tokenizer, options.chat_template, choice.gguf_templates)
    if plan.pooling and plan.described:
        template = _pooling_template(plan, tokenizer, template, options)
    generation_source = model_keys(plan) or side_files(plan.options.model, plan.checkpoint.commit)
    return TextFiles(
        generation_source=generation_source,
        tokenizer_folder=choice.folder,
        tokenizer=tokenizer,
        template=template,
        adapters=load_adapter_texts(plan, tokenizer, template, keeps_template=bool(options.chat_template)),
        generation=load_generation_defaults(generation_source, tokenizer, options),
        input_tokenizer=_input_tokenizer(plan),
    )


def _pooling_template(
    plan: Plan, tokenizer: Tokenizer | None, own: ChatTemplate | None, options: TextOptions
) -> ChatTemplate | None:
    """Only a decoder that reranks has one."""
    if tokenizer is None:
        message = f"{plan.options.model} has no tokenizer.json. Save it again with transformers, or use --tokenizer."
        raise CheckpointError.of("invalid_tokenizer", message)
    if plan.task == "rerank" and not plan.model.is_encoder:
        is_qwen3 = plan.checkpoint.config.get("model_type") == "qwen3"
        return choose_rerank_template(own, tokenizer, may_be_qwens=is_qwen3 and not options.chat_template)
    if options.chat_template:
        raise OptionError(f"{plan.options.model} takes its texts as they are. Leave --chat-template out.")
    return None


def _input_tokenizer(plan: Plan) -> InputTokenizer | None:
    name = plan.options.input_tokenizer
    if name and plan.described and plan.task != "embed":
        raise OptionError("--input-tokenizer is only for a model that embeds. Leave it out.")
    return load_input_tokenizer(name) if name else None


def _check_tokenizer(plan: Plan, tokenizer: Tokenizer | None) -> None:
    """Added tokens may lie beyond the model's, since trainers add one for padding and never use it."""
    if tokenizer is None or tokenizer.last_ordinary_id < plan.vocab_size:
        return
    message = (
        f"The tokenizer has ids up to {tokenizer.last_ordinary_id}, but the model has {plan.vocab_size} tokens, "
        "so it is another model's. Name the right one with --tokenizer."
    )
    _fails_verification(plan, Problem("tokenizer_mismatch", message))


def _try_template(plan: Plan, template: ChatTemplate | None, options: TextOptions) -> None:
    if template is None:
        return
    remedy = "Give another with --chat-template."
    if not template.source.strip():
        plan.problems.append(Problem("invalid_chat_template", f"The chat template is empty. {remedy}"))
        return
    try:
        _check_ids(plan, template.encode(_GREETING))
    except InvalidRequest as error:  # some are made for one kind of request, such as a translation
        plan.warnings.append(Problem("unusable_chat_template", f"A plain chat will fail. {error} {remedy}"))
        return
    try:
        if options.default_chat_template_kwargs:
            template.encode(_GREETING, variables=options.default_chat_template_kwargs)
    except InvalidRequest as error:
        plan.problems.append(Problem("invalid_option", f"--default-chat-template-kwargs fails every chat. {error}"))


def _try_check(plan: Plan, text: TextFiles, number: int, check: Check) -> None:
    if text.tokenizer is None or check.prompt is not None:
        return
    try:
        if text.template is None:
            raise InvalidRequest("It has messages, but there is no chat template. Give it a prompt.")
        _check_ids(plan, text.template.encode(check.messages))
    except InvalidRequest:  # a template's error may quote the check, which is private
        message = f"Your check {number} cannot run: no chat template takes its messages. Give it a prompt."
        _fails_verification(plan, Problem("invalid_check", message))


def _check_ids(plan: Plan, ids: list[int]) -> None:
    if max(ids, default=0) >= plan.vocab_size:
        raise InvalidRequest(f"The template writes token {max(ids)}, but the model has {plan.vocab_size} tokens.")


def _fails_verification(plan: Plan, finding: Problem) -> None:
    is_enforced = plan.options.verify and not plan.options.verify_warn_only
    (plan.problems if is_enforced else plan.warnings).append(finding)
