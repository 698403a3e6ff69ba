#!/usr/bin/env python3
"""Draw docs/performance.svg from the table of peers in docs/performance.md."""

from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
LEFT, UNIT, ROW, TOP = 240, 170, 30, 34


def ratios() -> list[tuple[str, float]]:
    blocks = (DOCS / "performance.md").read_text().split("\n\n")
    table = next(block for block in blocks if block.startswith("| Processor | Model | Workload |"))
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()[2:]]
    return [(", ".join(row[:3]), float(row[-1].split()[0])) for row in rows]


def draw(bars: list[tuple[str, float]]) -> str:
    width, height = LEFT + round(UNIT * max(ratio for _, ratio in bars)) + 60, TOP + ROW * len(bars) + 10
    shapes = [f'<rect width="{width}" height="{height}" fill="white"/>']
    for index, (label, ratio) in enumerate(bars):
        top, length = TOP + ROW * index, round(UNIT * ratio)
        shapes += [
            f'<text x="{LEFT - 8}" y="{top + 16}" text-anchor="end">{label}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{length}" height="22" fill="#3b7dd8"/>',
            f'<text x="{LEFT + length + 6}" y="{top + 16}">{ratio:.2f}x</text>',
        ]
    shapes += [
        f'<path d="M{LEFT + UNIT} {TOP - 8}V{height - 8}" stroke="black" stroke-dasharray="4 3"/>',
        f'<text x="{LEFT + UNIT}" y="{TOP - 14}" text-anchor="middle">the best peer</text>',
    ]
    attributes = f'width="{width}" height="{height}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {attributes}>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "performance.svg").write_text(draw(ratios()))
