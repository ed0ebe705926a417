"""Prints results as Markdown."""

import statistics


def spread(values: list[float], decimals: int) -> str:
    """The mean of the runs, and half of their range."""
    half = f" ±{(max(values) - min(values)) / 2:.{decimals}f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.{decimals}f}{half}"


def print_table(title: str, heading: list[str], rows: list[list[str]]) -> None:
    print(f"\n{title}{'' if title.endswith('.') else ':'}\n")
    for row in (heading, ["---"] * len(heading), *rows):
        print("| " + " | ".join(row) + " |", flush=True)
