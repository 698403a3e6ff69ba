"""The `quantserve` program. It imports only the command that is asked for, since several need no torch."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import re
import sys
import traceback
from pathlib import Path

import typer

from quantserve.errors import OptionError, QuantServeError
from quantserve.escaping import escape_controls, escape_entry

_COMMANDS = {
    "serve": "Serve a model over the OpenAI API and gRPC.",
    "inspect": "Check a checkpoint and plan its layout, without loading it.",
    "verify": "Load a model and prove its output.",
    "chat": "Talk to a running server.",
    "bench": "Measure throughput and latency.",
    "gateway": "Route requests to a cluster's models.",
    "operator": "Run the Kubernetes operator.",
}
_TAKE_SEVERAL = ("--served-model-name", "--api-key", "--allowed-media-domains", "--allowed-origins")
_FLAG = re.compile(r"--[a-z-]+|-[a-z]{1,2}")
_CLIENTS = ("chat", "bench")  # a word after their one key is a question or a URL


def main() -> None:
    # Plain help, because the rich kind cuts long flag names short.
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(help="Serve quantized language models.")(lambda: None)
    try:
        arguments = normalize(sys.argv[1:])
        for name, summary in _COMMANDS.items():
            if arguments[:1] == [name]:
                module = importlib.import_module(f"quantserve.cli.{name}")
                app.command(name, context_settings=getattr(module, "CONTEXT_SETTINGS", {}))(getattr(module, name))
            else:
                app.command(name, help=summary)(lambda: None)
        app(arguments, prog_name="quantserve")
    except QuantServeError as error:
        _fail(error)
    except ModuleNotFoundError as error:
        _fail(QuantServeError(f"This command needs the package {error.name}. Install it, or use a worker image."))
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception:  # a bug, whose message may quote a checkpoint or a server
        print(escape_entry(traceback.format_exc().rstrip()), file=sys.stderr)
        sys.exit(1)


def normalize(arguments: list[str]) -> list[str]:
    """Accept vLLM's spellings: underscores in flags, and several values after one flag."""
    names = [argument.partition("=")[0].replace("_", "-") for argument in arguments]
    model_is_named = "--model" in names or (len(names) > 1 and not names[1].startswith("-"))
    takes_lists = model_is_named and names[0] not in _CLIENTS
    normal: list[str] = []
    for argument, name in zip(arguments, names, strict=True):
        if normal[-1:] == ["--api-key"] and _FLAG.fullmatch(name):  # as after `--api-key $UNSET`
            raise OptionError(f"--api-key has no value, and would take the flag {name} for the key. Give it one.")
        if argument.startswith("--"):
            argument = name + argument[len(name) :]
        elif takes_lists and len(normal) > 1 and normal[-2] in _TAKE_SEVERAL and not argument.startswith("-"):
            normal.append(normal[-2])
        normal.append(argument)
    return normal


def _fail(error: QuantServeError) -> None:
    print(escape_entry(f"error: {error}"), file=sys.stderr)
    if path := os.environ.get("QUANTSERVE_TERMINATION_LOG"):
        report = error.report()
        report["message"] = escape_controls(report["message"])  # JSON leaves DEL and C1 as they are
        with contextlib.suppress(OSError):
            Path(path).write_text(json.dumps(report, ensure_ascii=False), "utf-8")
    sys.exit(1)
