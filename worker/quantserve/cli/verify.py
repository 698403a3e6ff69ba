"""`quantserve verify`."""

from dataclasses import replace

from quantserve.api.logs import configure_logging
from quantserve.api.options import ChatOptions, ServerOptions
from quantserve.cli.flags import with_options
from quantserve.cli.serve_options import ServeOptions
from quantserve.escaping import escape_line
from quantserve.options import EngineOptions


@with_options
def verify(options: EngineOptions, _serve: ServeOptions, server: ServerOptions, chat: ChatOptions) -> None:
    """Load a model as `serve` would with these flags, and prove its output. Exits 1 if a check fails."""
    from quantserve.replica.replica import Replica
    from quantserve.replica.verification.report import Report

    configure_logging(server.log_format)
    options = replace(options, verify=False)
    with Replica(options, chat, wants_report=True) as replica:
        report = replica.report
    assert report is not None
    print(Report([replace(finding, detail=escape_line(finding.detail)) for finding in report.findings]))
    report.raise_failures()
