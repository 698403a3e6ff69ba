"""What `inspect` finds, for a terminal."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from quantserve.formats.stored import StoredWeight
from quantserve.models.describe.caches import RECURRENT
from quantserve.models.describe.model import ModelSpec
from quantserve.plan.memory import Fit, format_bytes, kv_bytes_per_token, state_bytes
from quantserve.plan.plan import Plan
from quantserve.plan.report import bits_per_weight, kv_bytes_past_window

_LAYER = re.compile(r"(?:(?<=layers\.)|(?<=layer\.)|(?<=blocks\.))\d+")
_NUMBER = re.compile(r"(?<=\.)\d+(?=[.\[]|$)")


def print_report(plan: Plan, fit: Fit | None) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 200  # wrapping would only get in the way of grep
    if plan.weights:
        console.print(_overview(plan), _modules(plan.weights.values()))
    if plan.ranks:
        console.print(_ranks(plan))
    if fit:
        console.print(_verdict(fit), soft_wrap=True)
    for label, style, findings in (("warning", "yellow", plan.warnings), ("problem", "bold red", plan.problems)):
        for finding in findings:
            console.print(Text.assemble((f"{label} [{finding.code}] ", style), finding.message), soft_wrap=True)
    if not plan.problems:
        console.print("No problems found.", style="green")


def _overview(plan: Plan) -> Table:
    model, weights = plan.model, plan.weights.values()
    extras = [name for name, held in (("a vision tower", model.vision), ("an MTP head", model.mtp)) if held]
    architecture = f"{plan.architecture} with {' and '.join(extras)}" if extras else plan.architecture
    table = Table.grid(padding=(0, 2))
    table.add_row("Model", plan.options.model + (f" at {plan.checkpoint.commit}" if plan.checkpoint.commit else ""))
    table.add_row("Architecture", architecture)
    if plan.pooling and model.pooler:
        normalized = ", normalized" if plan.pooling.normalize else ""
        table.add_row("Task", f"{plan.task}, pooled by {' and '.join(model.pooler.modes)}{normalized}")
    table.add_row("Size", f"{len(model.layers)} layers, hidden {model.hidden_size}, vocabulary {model.vocab_size}")
    table.add_row("Weights", f"{plan.parameters:,} at {bits_per_weight(weights)} bits a weight")
    if plan.active_parameters < plan.parameters:
        table.add_row("Active", f"{plan.active_parameters:,} for each token")
    table.add_row("Context", f"{plan.max_model_len} tokens")
    if plan.draft and plan.draft.ranks:
        table.add_row("Draft", f"{plan.draft.options.model}, {format_bytes(plan.draft.ranks[0].weight_bytes)}")
    if plan.adapter_slots:
        rank = max(adapter.rank for adapter in plan.slotted_adapters)
        room = f"{plan.adapter_slots} loaded at once, in about {format_bytes(plan.adapter_bytes)}"
        table.add_row("Adapters", f"{len(plan.adapters) or 'To come,'} of ranks up to {rank}; {room}")
    return table


def _modules(weights: Iterable[StoredWeight]) -> Table:
    alike = defaultdict(list)
    for weight in weights:
        pattern = _NUMBER.sub("*", weight.module) if _LAYER.search(weight.module) else weight.module
        alike[pattern, weight.format, weight.shape].append(weight)
    table = _table("Module", "Layers", "Count", "Shape", "Format", "Bits")
    for (pattern, format, (rows, columns)), group in alike.items():
        layers = _runs(sorted({int(found[0]) for weight in group if (found := _LAYER.search(weight.module))}))
        table.add_row(pattern, layers, str(len(group)), f"{rows} x {columns}", format, f"{bits_per_weight(group):.2f}")
    return table


def _ranks(plan: Plan) -> Table:
    headings = list(dict.fromkeys(heading for block in plan.model.blocks for heading in block.sizes))
    table = _table("Rank", "Stage", "Layers", *headings, "Weights", "KV a token")
    has_window = kv_bytes_past_window(plan, plan.model) < kv_bytes_per_token(plan, plan.model)
    if has_window:
        table.add_column("Past the window", overflow="fold")
    has_state = RECURRENT in plan.model.cache_elements
    if has_state:
        table.add_column("State a request", overflow="fold")
    for number, rank in enumerate(plan.ranks):
        cells = [str(number), str(rank.stage), _runs(rank.layers)]
        cells += [_block_sizes(rank.spec, heading) for heading in headings]
        cells += [format_bytes(rank.weight_bytes), format_bytes(kv_bytes_per_token(plan, rank.spec))]
        if has_window:
            cells.append(format_bytes(kv_bytes_past_window(plan, rank.spec)))
        if has_state:
            cells.append(format_bytes(state_bytes(rank.spec)))
        table.add_row(*cells)
    return table


def _block_sizes(spec: ModelSpec, heading: str) -> str:
    """The values that a rank's blocks have under a heading, each once."""
    values = sorted({block.sizes[heading] for block in spec.blocks if heading in block.sizes})
    return ", ".join(map(str, values)) or "-"


def _verdict(fit: Fit) -> str:
    smallest = "none of up to 64 devices"
    if fit.smallest_layout:
        smallest = "tensor {} x pipeline {}".format(*fit.smallest_layout)
    return (
        f"It {'fits' if fit.fits else 'does not fit'} in {format_bytes(fit.device_memory)} a device, with about "
        f"{fit.cache_tokens:,} tokens of cache left. The smallest layout that fits: {smallest}."
    )


def _table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    return table


def _runs(numbers: Iterable[int]) -> str:
    """0, 1, 2, 5 as "0-2, 5"; and a long list by its count."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    if len(runs) > 4:
        return f"{sum(map(len, runs))} of {runs[0][0]}-{runs[-1][-1]}"
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
