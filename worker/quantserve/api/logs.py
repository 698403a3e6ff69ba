"""Logs, as text or as JSON lines. Nothing that a request holds is logged, bar its id."""

from __future__ import annotations

import json
import logging
from datetime import UTC, datetime

from quantserve.escaping import EscapingFormatter


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure_logging(log_format: str) -> None:
    handler = logging.StreamHandler()
    text = EscapingFormatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")
    handler.setFormatter(JsonFormatter() if log_format == "json" else text)
    log_to(handler)


def log_to(handler: logging.Handler) -> None:
    # Libraries keep to warnings: below that, HTTP clients log the URLs that requests gave them.
    logging.basicConfig(level=logging.WARNING, format="%(message)s", handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in ("quantserve", "quantserve_kernels"):
        logging.getLogger(package).setLevel(logging.INFO)
