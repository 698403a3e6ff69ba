"""What `compare` and `quantize` share: the flags that say how models read text, and a progress display."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rich.console import Console
from rich.progress import Progress

from quantserve.options import EngineOptions, make_options
from quantserve.plan import Plan
from quantserve.quality.passages import MOST_TOKENS
from quantserve.ranks.start import choose_device
from quantserve.settings import option, parse_count


@dataclass(frozen=True)
class QualityOptions:
    revision: str | None = option(None, "The hub's branch, tag or commit of the first model.")
    tokenizer: str | None = option(None, "A folder or hub id to take the first model's tokenizer from.")
    window: int = option(
        1024, "The tokens in each passage that a text is cut into.", minimum=8, maximum=MOST_TOKENS, parse=parse_count
    )
    device: str = option("auto", "Where to compute.", choices=("auto", "cpu", "cuda"))

    def for_model(self, model: str, quantization: str | None = None) -> EngineOptions:
        options = make_options(model, revision=self.revision, tokenizer=self.tokenizer, device=self.device)
        return replace(options, quantization=quantization, device=choose_device(options))

    def window_for(self, plan: Plan) -> int:
        return min(self.window, plan.max_model_len)


def show_progress() -> Progress:
    return Progress(console=Console(stderr=True))
