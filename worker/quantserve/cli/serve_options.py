"""The flags of `serve` that belong to neither the engine nor the API."""

from __future__ import annotations

from dataclasses import dataclass

from quantserve.options import IgnoredOptions
from quantserve.settings import option


@dataclass(frozen=True)
class ServeOptions(IgnoredOptions):
    served_model_name: tuple[str, ...] = option((), "A name that clients ask for; may repeat. Default: MODEL.")
    drain_seconds: float = option(30.0, "How long running requests may go on after SIGTERM.", minimum=0)
