"""Timings, summed up as JSON or a table."""

from __future__ import annotations

from collections import Counter
from itertools import pairwise
from typing import Any

import numpy as np
from rich.table import Table
from rich.text import Text

from quantserve.bench.run import Measurement
from quantserve.escaping import escape_line

LABELS = {
    "requests_per_second": "Requests/s",
    "input_tokens_per_second": "Input tokens/s",
    "output_tokens_per_second": "Output tokens/s",
    "ttft_p50_ms": "Time to first token, p50 (ms)",
    "ttft_p99_ms": "Time to first token, p99 (ms)",
    "itl_p50_ms": "Time between tokens, p50 (ms)",
    "itl_p99_ms": "Time between tokens, p99 (ms)",
    "tpot_p50_ms": "Time per output token, p50 (ms)",
    "tpot_p99_ms": "Time per output token, p99 (ms)",
    "latency_p50_ms": "Whole request, p50 (ms)",
    "latency_p99_ms": "Whole request, p99 (ms)",
}


def summarize(measurements: list[Measurement]) -> dict[str, Any]:
    results = [_result(measurement) for measurement in measurements]
    if len(results) == 1:
        return {"results": results}
    first, second = results
    ratios = {key: first[key] / second[key] if first[key] and second[key] else None for key in LABELS}
    return {"results": results, "ratios": ratios}


def as_table(summary: dict[str, Any]) -> Table:
    results, ratios = summary["results"], summary.get("ratios")
    table = Table("")
    for result in results:
        table.add_column(Text(escape_line(result["target"])), justify="right", overflow="fold")
    if ratios:
        table.add_column("first / second", justify="right")
    for key in ("completed", "failed"):
        table.add_row(key.capitalize(), *(str(result[key]) for result in results))
    for key, label in LABELS.items():
        cells = [_cell(result[key], "{:,.2f}") for result in results]
        table.add_row(label, *cells, *([_cell(ratios[key], "{:.2f}x")] if ratios else []))
    return table


def _cell(value: float | None, pattern: str) -> str:
    return "-" if value is None else pattern.format(value)


def _result(measurement: Measurement) -> dict[str, Any]:
    done = [timing for timing in measurement.timings if not timing.error]
    input_tokens = sum(timing.input_tokens for timing in done)
    output_tokens = sum(timing.output_tokens for timing in done)
    result = {
        "target": measurement.target.name,
        "model": measurement.target.model,
        "completed": len(done),
        "failed": len(measurement.timings) - len(done),
        "errors": dict(Counter(timing.error for timing in measurement.timings if timing.error)),
        "seconds": measurement.seconds,
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "requests_per_second": len(done) / measurement.seconds,
        "input_tokens_per_second": input_tokens / measurement.seconds,
        "output_tokens_per_second": output_tokens / measurement.seconds,
    }
    samples = {
        "ttft": [timing.arrivals[0] for timing in done],
        "itl": [later - earlier for timing in done for earlier, later in pairwise(timing.arrivals)],
        # A chunk may hold several tokens, as under speculation; this one does not depend on how they are cut.
        "tpot": [(t.arrivals[-1] - t.arrivals[0]) / (t.output_tokens - 1) for t in done if t.output_tokens > 1],
        "latency": [timing.seconds for timing in done],
    }
    for name, seconds in samples.items():
        for percent in (50, 99):
            result[f"{name}_p{percent}_ms"] = 1000 * float(np.percentile(seconds, percent)) if seconds else None
    return result
