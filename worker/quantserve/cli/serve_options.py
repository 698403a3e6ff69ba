"""The flags of `serve` that belong to neither the engine nor the API."""

from __future__ import annotations

import sys
from dataclasses import dataclass

from quantserve.settings import flag_name, option

# vLLM's flags that mean nothing here. The list is closed: any other flag works or is an error.
_WITHOUT_EFFECT = {
    "trust_remote_code": "no code from a checkpoint is ever run",
    "load_format": "the format is found from the checkpoint",
    "compilation_config": "nothing is compiled by torch",
    "disable_custom_all_reduce": "there is no custom all-reduce",
    "disable_log_requests": "prompts are never logged",
    "disable_log_stats": "statistics go to /metrics only",
    "enable_chunked_prefill": "prefill is always chunked",
    "swap_space": "preempted requests are recomputed",
}


@dataclass(frozen=True)
class ServeOptions:
    served_model_name: tuple[str, ...] = option((), "A name that clients ask for; may repeat. Default: MODEL.")
    drain_seconds: float = option(30.0, "How long running requests may go on after SIGTERM.", minimum=0)
    trust_remote_code: bool = option(False, "", hidden=True)
    load_format: str | None = option(None, "", hidden=True, choices=("auto", "safetensors", "bitsandbytes"))
    compilation_config: str | None = option(None, "", hidden=True)
    disable_custom_all_reduce: bool = option(False, "", hidden=True)
    disable_log_requests: bool = option(False, "", hidden=True)
    disable_log_stats: bool = option(False, "", hidden=True)
    enable_chunked_prefill: bool = option(False, "", hidden=True)
    swap_space: str | None = option(None, "", hidden=True)

    def __post_init__(self) -> None:
        for name, why in _WITHOUT_EFFECT.items():
            if getattr(self, name):
                print(f"{flag_name(name)} has no effect and is ignored: {why}.", file=sys.stderr)
