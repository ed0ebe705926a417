"""Draws the README's plot from the published tables, so that the two cannot disagree.

Usage: plot.py PAGE SVG
"""

import re
import sys
from pathlib import Path

from matplotlib import pyplot
from matplotlib.axes import Axes

EXPERTS = ("one-thread", "taskset", "no-spin", "joblib")
COLOURS = {
    "Plain Linux": "#888888",
    "One after another": "#e69f00",
    "The expert's best setting": "#009e73",
    "consolidator": "#0072b2",
}


def first_table(page: str, block: str) -> dict[str, dict[str, str]]:
    """Its cells, by row and column."""
    parts = page.partition(f"<!-- {block} -->")[2].split("\n\n")
    lines = next(part for part in parts if part.startswith("|")).splitlines()
    heading, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {row[0]: dict(zip(heading, row, strict=True)) for row in rows}


def mean(cell: str) -> float:
    return float(cell.lstrip(">").partition(" ±")[0])


def draw_fit(panel: Axes, table: dict[str, dict[str, str]]) -> None:
    for at, row in enumerate(table.values()):
        expert = min((row[name] for name in EXPERTS if row.get(name)), key=mean)
        cells = (row["linux"], row["serial"], expert, row["fit"])
        for place, (cell, name) in enumerate(zip(cells, COLOURS, strict=True)):
            if cell:
                y, spread = at + (place - 1.5) * 0.21, float(cell.partition(" ±")[2] or 0)
                style = {"color": COLOURS[name], "error_kw": {"linewidth": 0.7}}
                bar = panel.barh(
                    y, mean(cell), 0.2, xerr=spread, label=None if at else name, **style
                )
                panel.bar_label(bar, [cell.partition(" ±")[0]], padding=2, fontsize=7)
    panel.set(title="One command, under fit", xlabel="Seconds to finish (> was stopped)")
    panel.legend(loc="lower center", bbox_to_anchor=(0.5, 1.06), ncols=2, frameon=False)


def draw_score(panel: Axes, table: dict[str, dict[str, str]]) -> None:
    for at, row in enumerate(table.values()):
        middle, low, high = map(float, re.findall(r"[\d.]+", row["its time over ours"]))
        errors = [[middle - low], [high - middle]]
        panel.errorbar(middle, at, xerr=errors, fmt="o", color=COLOURS["consolidator"])
    panel.axvline(1, color=COLOURS["Plain Linux"], linewidth=0.7)
    panel.set(
        title="A batch, under plain run",
        xlabel="The best of Linux, a loop and calm waits by hand:\n"
        "its time over ours, with 95% intervals",
    )


def main() -> None:
    page = Path(sys.argv[1]).read_text()
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "consolidator", "font.size": 9}
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 4.8), layout="constrained")
    for panel, (block, draw) in zip(
        panels, [("fit", draw_fit), ("score", draw_score)], strict=True
    ):
        table = first_table(page, block)
        draw(panel, table)
        panel.set_yticks(range(len(table)), list(table))
        panel.invert_yaxis()
        panel.margins(x=0.12, y=0.03)
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(sys.argv[2], metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
