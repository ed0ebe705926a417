"""Draws the README's plot from the published tables, so that the two cannot disagree.

Usage: plot.py PAGE SVG
"""

import sys
from pathlib import Path

from matplotlib import pyplot

EXPERTS = ("one-thread", "taskset", "no-spin", "joblib")
COLOURS = {
    "Plain Linux": "#888888",
    "One after another": "#e69f00",
    "The expert's best setting": "#009e73",
    "consolidator": "#0072b2",
}
# The block of the page, the panel's title, and our column.
PANELS = (
    ("fit", "One command, under fit", "fit"),
    ("batches", "A batch, under run --fit", "run-fit"),
)


def first_table(page: str, block: str) -> dict[str, dict[str, str]]:
    """Its cells, by row and column."""
    parts = page.partition(f"<!-- {block} -->")[2].split("\n\n")
    lines = next(part for part in parts if part.startswith("|")).splitlines()
    heading, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {row[0]: dict(zip(heading, row, strict=True)) for row in rows}


def mean(cell: str) -> float:
    return float(cell.lstrip(">").partition(" ±")[0])


def main() -> None:
    page = Path(sys.argv[1]).read_text()
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "consolidator", "font.size": 9}
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 4.2), layout="constrained")
    for panel, (block, title, ours) in zip(panels, PANELS, strict=True):
        table = first_table(page, block)
        for at, row in enumerate(table.values()):
            expert = min((row[name] for name in EXPERTS if row.get(name)), key=mean)
            cells = (row["linux"], row["serial"], expert, row[ours])
            for place, (cell, name) in enumerate(zip(cells, COLOURS, strict=True)):
                if cell:
                    y, spread = at + (place - 1.5) * 0.21, float(cell.partition(" ±")[2] or 0)
                    label = None if at or block != "batches" else name
                    style = {"color": COLOURS[name], "error_kw": {"linewidth": 0.7}}
                    bar = panel.barh(y, mean(cell), 0.2, xerr=spread, label=label, **style)
                    panel.bar_label(bar, [cell.partition(" ±")[0]], padding=2, fontsize=7)
        panel.set_yticks(range(len(table)), list(table))
        panel.set(title=title, xlabel="Seconds to finish (> is a run that was stopped)")
        panel.invert_yaxis()
        panel.margins(x=0.12, y=0.01)
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(COLOURS), frameon=False)
    figure.savefig(sys.argv[2], metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
