"""The `quantserve` program. It imports only the command that is asked for, since several need no torch."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import sys
import traceback
from pathlib import Path

import typer

from quantserve.cli.arguments import normalize
from quantserve.errors import QuantServeError
from quantserve.escaping import escape_controls, escape_entry

_COMMANDS = {
    "serve": "Serve a model over the OpenAI API and gRPC.",
    "inspect": "Check a checkpoint and plan its layout, without loading it.",
    "verify": "Load a model and prove its output.",
    "compare": "Measure what a quantization costs.",
    "quantize": "Write a quantized checkpoint.",
    "chat": "Talk to a running server.",
    "bench": "Measure throughput and latency.",
    "gateway": "Route requests to a cluster's models.",
    "keys": "Make a release's keys in the cluster.",
    "operator": "Run the Kubernetes operator.",
}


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


def _fail(error: QuantServeError) -> None:
    print(escape_entry(f"error: {error}"), file=sys.stderr)
    if path := os.environ.get("QUANTSERVE_TERMINATION_LOG"):
        report = error.report()
        report["message"] = escape_controls(report["message"])  # JSON leaves DEL and C1 as they are
        with contextlib.suppress(OSError):
            Path(path).write_text(json.dumps(report, ensure_ascii=False), "utf-8")
    sys.exit(1)
