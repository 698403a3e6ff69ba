"""The flags of `serve` and `inspect` that belong to neither the engine nor the API."""

from __future__ import annotations

from dataclasses import dataclass

from quantserve.settings import option, parse_size


@dataclass(frozen=True)
class ServeOptions:
    config: str | None = option(None, "A YAML file of flags. Those on the command line win.")
    served_model_name: tuple[str, ...] = option((), "A name that clients ask for; may repeat. Default: MODEL.")
    drain_seconds: float = option(30.0, "How long running requests may go on after SIGTERM.", minimum=0)


@dataclass(frozen=True)
class InspectOptions:
    json: bool = option(False, "Print one JSON object instead of tables.")
    device_memory: int | None = option(
        None, "Say whether it fits devices of this size, such as 80Gi.", minimum=1, parse=parse_size
    )
    devices_per_node: int = option(8, "The most tensor ranks that the smallest layout may have.", minimum=1)
    download: bool = option(False, "Also fetch the model, tokenizer and draft, if they are sound and can fit.")
