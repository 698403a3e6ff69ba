"""A comparison as JSON, and that JSON as a table, a chart and examples."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import asdict
from itertools import combinations
from typing import Any

from rich.console import Console
from rich.table import Table

from quantserve.escaping import escape_line
from quantserve.plan.memory import format_bytes
from quantserve.quality.compare import Comparison, Scores
from quantserve.quality.statistics import Estimate

Json = dict[str, Any]

_CHART_ROWS = 8
_CHART_COLUMNS = 48
_LEAST_CHARTED_KL = 1e-6
_LOG_WIDTH = 120  # of output that goes to no terminal
_FIGURES = {"kl": ".3g", "kl_p99": ".3g", "same_top_token": ".1%", "perplexity": ".2f", "perplexity_ratio": ".3f"}


def summarize(comparison: Comparison) -> Json:
    candidates = []
    for index, scores in enumerate(comparison.candidates):
        gaps = [(other, gap) for (one, other), gap in comparison.kl_gaps.items() if one == index]
        entry = _common(comparison, scores)
        entry |= _figure("kl", scores.kl.estimate().within(0))
        entry |= _figure("kl_p99", scores.kl_histogram.quantile(0.99))
        entry |= _figure("same_top_token", scores.same_top_token.estimate().within(0, 1))
        entry |= _figure("perplexity_ratio", scores.extra_loss.estimate().exp())
        entry["kl_within_noise_of"] = [other for other, gap in gaps if gap.estimate().may_be_zero]
        entry["same_answers"] = comparison.answers - scores.parted_answers if comparison.answers else None
        entry["partings"] = list(map(asdict, scores.partings))
        candidates.append(entry)
    return {
        "tokens": comparison.baseline.loss.count,
        "answers": comparison.answers,
        "baseline": _common(comparison, comparison.baseline),
        "candidates": candidates,
    }


def _common(comparison: Comparison, scores: Scores) -> Json:
    return {
        "name": scores.model.name,
        "weight_bytes": scores.model.plan.model.weight_bytes,
        "bits_per_byte": comparison.bits_per_byte(scores),
        **_figure("perplexity", scores.loss.estimate().exp()),
    }


def _figure(name: str, estimate: Estimate) -> Json:
    return {name: estimate.value, f"{name}_interval": estimate.interval}


def print_summary(summary: Json, source: str) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    candidates = summary["candidates"]
    console.print(_table(summary))
    note = "Under each figure is its 95% interval."
    if candidates[0]["kl_interval"] is None:
        note = "That is too few for intervals, so the figures may be noise."
    lines = [f"Scored on {summary['tokens']:,} tokens of {source}. {note}"]
    for first, second in combinations(range(len(candidates)), 2):
        if second in candidates[first]["kl_within_noise_of"]:
            lines.append(f"The KL of {first + 1} and that of {second + 1} differ by no more than noise.")
    if len(candidates) > 1:
        lines += ["", *_chart(candidates)]
    for number, candidate in enumerate(candidates, 1):
        lines += _partings(number, candidate, summary["answers"])
    for line in lines:
        console.print(escape_line(line), soft_wrap=True)


def _table(summary: Json) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("")
    table.add_column("Model", overflow="fold")
    for heading in ("Size", "Mean KL", "p99 KL", "Same top", "Perplexity", "Ratio"):
        table.add_column(heading, justify="right", overflow="fold")
    for number, entry in enumerate([summary["baseline"], *summary["candidates"]]):
        figures = [_cell(entry, name) for name in _FIGURES]
        table.add_row(str(number or ""), escape_line(entry["name"]), format_bytes(entry["weight_bytes"]), *figures)
    return table


def _cell(entry: Json, name: str) -> str:
    if name not in entry:
        return ""
    style = _FIGURES[name]
    interval = "-".join(format(end, style) for end in entry[f"{name}_interval"] or ())
    return f"{entry[name]:{style}}\n{interval}".strip()


def _chart(candidates: list[Json]) -> Iterator[str]:
    """Each candidate's number, at its size and its KL. Lower and further left is better."""
    sizes = [candidate["weight_bytes"] for candidate in candidates]
    heights = [math.log(max(candidate["kl"], _LEAST_CHARTED_KL)) for candidate in candidates]
    points: dict[int, list[tuple[int, int]]] = {row: [] for row in range(_CHART_ROWS)}
    places = zip(_spread(heights, _CHART_ROWS), _spread(sizes, _CHART_COLUMNS), strict=True)
    for number, (row, column) in enumerate(places, 1):
        points[row].append((column, number))
    labels = {0: f"{math.exp(min(heights)):.3g}", _CHART_ROWS - 1: f"{math.exp(max(heights)):.3g}"}
    yield "Mean KL (log scale) against size:"
    for row in reversed(points):
        line = ""
        for column, number in sorted(points[row]):
            line = f"{line.ljust(column)} {number}"
        yield f"{labels.get(row, ''):>9} |{line}"
    yield f"{'':9} +{'-' * (_CHART_COLUMNS + 2)}"
    yield f"{'':12}{format_bytes(min(sizes)):<12}{format_bytes(max(sizes)):>{_CHART_COLUMNS - 12}}"


def _spread(values: list[float], cells: int) -> list[int]:
    span = max(values) - min(values) or 1
    return [round((value - min(values)) / span * (cells - 1)) for value in values]


def _partings(number: int, candidate: Json, answers: int) -> Iterator[str]:
    name = f"{number} ({candidate['name']})"
    yield ""
    if answers:
        yield f"{name} has the baseline's top token all through {candidate['same_answers']} of {answers} answers."
    if candidate["partings"]:
        yield f"Where {name} parts from the baseline most sharply:"
    for parting in candidate["partings"]:
        place = f"line {parting['line']}: " if parting["line"] else ""
        choice = f"{parting['candidate_token']!r} instead of {parting['baseline_token']!r}"
        yield f"  {place}after {parting['context']!r}: {choice} (KL {parting['kl']:.2g})"
