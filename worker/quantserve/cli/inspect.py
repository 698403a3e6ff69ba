"""`quantserve inspect`."""

import contextlib
import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

import typer

from quantserve.api.options import ChatOptions, ServerOptions
from quantserve.cli.flags import with_options
from quantserve.cli.serve_options import ServeOptions
from quantserve.errors import CheckpointError, Problem
from quantserve.escaping import escape_line
from quantserve.options import EngineOptions
from quantserve.plan import Plan, make_plan
from quantserve.plan.fetch import fetch_weights
from quantserve.plan.generation import check_generation_config
from quantserve.plan.memory import assess_fit, fit_problem
from quantserve.plan.report import full_report, short_report
from quantserve.plan.tables import print_report
from quantserve.plan.vocabulary import tokenizer_folder
from quantserve.settings import option, parse_size
from quantserve.text.template import find_templates
from quantserve.text.tokenizer import has_tokenizer


@dataclass(frozen=True)
class InspectOptions:
    json: bool = option(False, "Print one JSON object instead of tables.")
    device_memory: int | None = option(
        None, "Say whether it fits devices of this size, such as 80Gi.", minimum=1, parse=parse_size
    )
    devices_per_node: int = option(8, "The most tensor ranks that the smallest layout may have.", minimum=1)
    download: bool = option(False, "Also fetch the model, tokenizer and draft, if they are sound and can fit.")


@with_options
def inspect(
    engine: EngineOptions, options: InspectOptions, serve: ServeOptions, server: ServerOptions, chat: ChatOptions
) -> None:
    """Check a checkpoint and plan its shards from headers alone. Takes the flags of serve."""
    plan = make_plan(engine)
    fit = None
    if options.device_memory and plan.ranks:
        fit = assess_fit(plan, options.device_memory, options.devices_per_node)
    if options.download and not plan.problems and (not fit or fit.fits or fit.smallest_layout):
        try:
            fetch_weights(plan)
        except CheckpointError as error:
            plan.problems += error.problems
    tokenizer_commit = _check_text_files(plan, chat)
    if fit and plan.ranks and not fit.fits:
        plan.problems.append(fit_problem(plan, fit))

    if path := os.environ.get("QUANTSERVE_TERMINATION_LOG"):
        with contextlib.suppress(OSError):
            Path(path).write_text(short_report(plan, fit, tokenizer_commit))
    if options.json:
        print(json.dumps(full_report(plan, fit), indent=2))
    else:
        print_report(_escaped(plan), fit)
    if plan.problems:
        raise typer.Exit(1)


def _escaped(plan: Plan) -> Plan:
    """The plan with its foreign text made safe to print. Findings quote tensors' names and the config's values."""
    return replace(
        plan,
        options=replace(plan.options, model=escape_line(plan.options.model)),
        problems=[Problem(problem.code, escape_line(problem.message)) for problem in plan.problems],
        warnings=[Problem(warning.code, escape_line(warning.message)) for warning in plan.warnings],
        draft=_escaped(plan.draft) if plan.draft else None,
    )


def _check_text_files(plan: Plan, chat: ChatOptions) -> str | None:
    """Look for a tokenizer and a template without loading them. Returns the tokenizer's commit, if it has one."""
    if plan.opened is None:
        return None
    try:
        folder = tokenizer_folder(plan)
        has_template = bool(chat.chat_template) or "default" in find_templates(folder)
        check_generation_config(plan, own_sampling=chat.own_sampling)
    except CheckpointError as error:
        plan.problems += error.problems
        return None
    source = plan.options.tokenizer or plan.options.model
    if not has_tokenizer(folder):
        message = f"{source} has no tokenizer.json, so only prompts of token ids will work. Name one with --tokenizer."
        plan.warnings.append(Problem("no_tokenizer", message))
    if not has_template:
        message = f"{source} has no chat template, so completions will work but chat will not. Pass --chat-template."
        plan.warnings.append(Problem("no_chat_template", message))
    return None if os.path.isdir(os.path.expanduser(source)) else folder.name
