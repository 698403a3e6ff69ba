"""`quantserve bench`."""

import asyncio
import json
import signal
import sys
from contextlib import ExitStack
from dataclasses import asdict
from itertools import takewhile
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from quantserve.api.keys import checked_key
from quantserve.bench.report import as_table, summarize
from quantserve.bench.run import measure
from quantserve.bench.serving import serving
from quantserve.bench.workload import Workload
from quantserve.cli.flags import with_options
from quantserve.errors import OptionError, QuantServeError

CONTEXT_SETTINGS = {"ignore_unknown_options": True}


@with_options
def bench(
    workload: Workload,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="URL|MODEL [URL|MODEL] [SERVE FLAGS]",
            help="A server's URL, or a model to start with the flags of `serve` that follow. Two are compared.",
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="The model to ask a URL for (default: its first), or else the one to start.")
    ] = None,
    api_key: Annotated[str | None, typer.Option(envvar="QUANTSERVE_API_KEY", help="Sent to every server.")] = None,
    timeout: Annotated[float, typer.Option(min=0.001, help="Seconds of silence that fail a request.")] = 600,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Measure the throughput and latency of OpenAI-compatible servers."""
    if api_key:
        api_key = checked_key(api_key, "--api-key or QUANTSERVE_API_KEY")
    targets, serve_flags = _split(arguments or [], model)
    if model and any(map(_is_url, targets)):
        serve_flags += ["--served-model-name", model]
    elif model and targets != [model]:
        raise OptionError("Give the model once: as an argument or with --model.")
    else:
        model = None

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that a server of ours is stopped
    with ExitStack() as stack:
        servers = [
            (name, name if _is_url(name) else stack.enter_context(serving(name, serve_flags))) for name in targets
        ]
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as progress:
            measured = asyncio.run(measure(servers, workload, progress, model=model, api_key=api_key, timeout=timeout))

    summary = summarize(measured)
    if as_json:
        print(json.dumps({"workload": asdict(workload)} | summary, indent=2))
    else:
        Console().print(as_table(summary))
    failures = [
        f"{count} requests to {result['target']} failed: {error}"
        for result in summary["results"]
        for error, count in result["errors"].items()
    ]
    if failures:
        raise QuantServeError("\n".join(failures[:10]))


def _is_url(target: str) -> bool:
    return target.startswith(("http://", "https://"))


def _split(arguments: list[str], model: str | None) -> tuple[list[str], list[str]]:
    targets = list(takewhile(lambda argument: not argument.startswith("-"), arguments))
    serve_flags = arguments[len(targets) :]
    if not targets and model:
        targets = [model]
    if not 1 <= len(targets) <= 2:
        raise OptionError("Name one or two URLs or models first, as in: quantserve bench http://127.0.0.1:8000")
    if serve_flags and all(map(_is_url, targets)):
        raise OptionError(f"bench has no option {serve_flags[0]}, and starts no server to pass it to. See --help.")
    return targets, serve_flags
