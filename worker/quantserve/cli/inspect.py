"""`quantserve inspect`."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import typer

from quantserve.api.keys import configured_keys
from quantserve.api.options import ChatOptions, ServerOptions
from quantserve.checkpoint.source import local_source
from quantserve.cli.flags import with_options
from quantserve.cli.serve_options import InspectOptions, ServeOptions
from quantserve.errors import CheckpointError, Problem
from quantserve.escaping import escape_line
from quantserve.options import EngineOptions
from quantserve.plan import Plan
from quantserve.plan.enough_cache import check_asked_cache
from quantserve.plan.fetch import fetch_weights
from quantserve.plan.memory import assess_fit, fit_problem
from quantserve.plan.report import full_report, short_report
from quantserve.plan.tables import print_report
from quantserve.plan.verdict import TextFiles, judge


@with_options
def inspect(
    engine: EngineOptions, options: InspectOptions, serve: ServeOptions, server: ServerOptions, chat: ChatOptions
) -> None:
    """Check a checkpoint and plan its shards from headers alone. Takes the flags of serve."""
    server.read_certificate()
    configured_keys(server.api_key)
    plan, text = judge(engine, chat)
    fit = None
    if options.device_memory and plan.ranks:
        fit = assess_fit(plan, options.device_memory, options.devices_per_node)
    if options.download and not plan.problems and (not fit or fit.fits or fit.smallest_layout):
        try:
            fetch_weights(plan)
        except CheckpointError as error:
            plan.problems += error.problems
    if text is not None:
        plan.warnings += _missing_text(plan, text)
    if fit and plan.ranks and not fit.fits:
        plan.problems.append(fit_problem(plan, fit))
    elif fit is None:
        plan.problems += check_asked_cache(plan)

    if path := os.environ.get("QUANTSERVE_TERMINATION_LOG"):
        with contextlib.suppress(OSError):
            Path(path).write_text(short_report(plan, fit, _tokenizer_commit(plan, text)))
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


def _missing_text(plan: Plan, text: TextFiles) -> Iterator[Problem]:
    source = plan.options.tokenizer or plan.options.model
    if text.tokenizer is None:
        message = f"{source} has no tokenizer.json, so only prompts of token ids will work. Name one with --tokenizer."
        yield Problem("no_tokenizer", message)
    elif text.template is None and plan.task == "generate" and not plan.problems:
        message = f"{source} has no chat template, so completions will work but chat will not. Pass --chat-template."
        yield Problem("no_chat_template", message)


def _tokenizer_commit(plan: Plan, text: TextFiles | None) -> str | None:
    source = plan.options.tokenizer or plan.options.model
    if text is None or local_source(source):
        return None
    return text.tokenizer_folder.name
