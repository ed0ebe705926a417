"""Prints results as Markdown."""


def print_table(title: str, heading: list[str], rows: list[list[str]]) -> None:
    print(f"\n{title}\n")
    for row in (heading, ["---"] * len(heading), *rows):
        print("| " + " | ".join(row) + " |", flush=True)
