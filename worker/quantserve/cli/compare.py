"""`quantserve compare`."""

import json
import logging
import os
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import Progress

from quantserve.api.logs import configure_logging
from quantserve.cli.flags import with_options
from quantserve.cli.quality_options import QualityOptions, show_progress
from quantserve.errors import OptionError, QuantServeError
from quantserve.formats.on_load import SCHEMES
from quantserve.quality.chats import ANSWER_TOKENS, longest_chat, needs_answer, read_chats, with_answers
from quantserve.quality.model import Model, check_same_tokens, is_scheme, open_model
from quantserve.quality.passages import BUILT_IN_TEXT, Passages, read_text
from quantserve.settings import option, parse_count

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CompareOptions:
    text: str | None = option(None, "A UTF-8 file to score. Default: a built-in text.")
    prompts: str | None = option(None, 'A JSONL file of chats, {"messages": [...]}, whose answers are scored.')
    max_tokens: int | None = option(None, "Read only about so many tokens of each file.", minimum=1, parse=parse_count)
    max_kl: float | None = option(None, "Exit 1 if a candidate's mean KL is above this.", minimum=0)
    json: bool = option(False, "Print one JSON object instead of tables.")


@with_options
def compare(
    baseline: Annotated[str, typer.Argument(metavar="BASELINE", help="A MODEL, usually the unquantized one.")],
    candidates: Annotated[
        list[str],
        typer.Argument(metavar="CANDIDATE...", help="A MODEL, or a scheme such as int4 to quantize BASELINE with."),
    ],
    options: CompareOptions,
    shared: QualityOptions,
) -> None:
    """Measure how far quantized models are from a baseline: KL, top tokens, perplexity and size."""
    from quantserve.quality.compare import compare_models
    from quantserve.quality.report import print_summary, summarize

    configure_logging("text")
    first = open_model(shared.for_model(baseline))
    others = [_open_candidate(first, name, shared) for name in candidates]
    window = min(shared.window_for(model.plan) for model in [first, *others])
    with show_progress() as progress:
        passages = _read(first, options, window, progress)
        summary = summarize(compare_models(first, others, passages, progress))

    if options.json:
        print(json.dumps(summary, indent=2))
    else:
        print_summary(summary, " and ".join(filter(None, [options.text, options.prompts])) or "the built-in text")
    failures = [
        f"{candidate['name']} has a mean KL of {candidate['kl']:.3g}, above --max-kl {options.max_kl:g}."
        for candidate in summary["candidates"]
        if options.max_kl is not None and candidate["kl"] > options.max_kl
    ]
    if failures:
        raise QuantServeError("\n".join(failures))


def _open_candidate(baseline: Model, name: str, shared: QualityOptions) -> Model:
    if not is_scheme(name):
        if "/" not in name and not os.path.exists(name):  # the hub's answer would not mention the schemes
            raise OptionError(
                f"{name} is no scheme, folder or file. Give one of {', '.join(SCHEMES)}, a path, "
                "or a hub id such as ORG/NAME or ORG/NAME:Q4_K_M. Separate candidates with spaces."
            )
        candidate = open_model(replace(shared, revision=None, tokenizer=None).for_model(name))
        check_same_tokens(baseline, candidate)
        return candidate
    if os.path.exists(name):
        log.warning("%s is taken as a scheme. For the folder, write ./%s.", name, name)
    if baseline.plan.checkpoint.quantization:
        raise OptionError(f"{baseline.name} is quantized already, so {name} cannot be applied. Name the original.")
    return open_model(replace(baseline.options, quantization=name), name)


def _read(baseline: Model, options: CompareOptions, window: int, progress: Progress) -> Passages:
    parts = []
    if options.text is not None or options.prompts is None:
        path = BUILT_IN_TEXT if options.text is None else Path(options.text)
        parts.append(Passages(read_text(path, baseline.needed_tokenizer(), window), options.max_tokens))
    if options.prompts is not None:
        chats = Passages(read_chats(Path(options.prompts), baseline), options.max_tokens)
        parts.append(_answered(baseline, chats, progress) if any(map(needs_answer, chats)) else chats)
    return parts[0] if len(parts) == 1 else Passages(chain(*parts))


def _answered(baseline: Model, chats: Passages, progress: Progress) -> Passages:
    """The baseline is loaded for this alone, and is gone before any model is scored."""
    from quantserve.replica.engine import Engine

    options = baseline.options
    context = min(max(len(chat.ids) for chat in chats) + ANSWER_TOKENS, longest_chat(baseline))
    task = progress.add_task("Answering the prompts", total=sum(map(needs_answer, chats)))
    settings = {"revision": options.revision, "tokenizer": options.tokenizer, "device": options.device}
    with Engine(options.model, max_model_len=context, language_model_only=True, verify=False, **settings) as engine:

        def generate(prompts: list[list[int]]) -> list[list[int]]:
            answers = engine.generate(prompts, max_tokens=ANSWER_TOKENS, temperature=0)
            progress.advance(task, len(prompts))
            return [answer.token_ids for answer in answers]

        return Passages(with_answers(chats, generate))
