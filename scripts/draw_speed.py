"""Draws docs/img/speed.svg from the first table of docs/reference/performance.md.

python3 scripts/draw_speed.py     # needs matplotlib
"""

from itertools import dropwhile, takewhile
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
COLOURS = {"fabtrace": "#0072b2", "Socket": "#d55e00"}
PANELS = {"yes": "With extra threads", "no": "With no extra threads"}


def first_table(page: str) -> list[list[str]]:
    def is_row(line: str) -> bool:
        return line.startswith("|")

    rows = takewhile(is_row, dropwhile(lambda line: not is_row(line), page.splitlines()))
    return [[cell.strip() for cell in row.strip("|").split("|")] for row in rows]


def main() -> None:
    heading, _, *rows = first_table((DOCS / "reference/performance.md").read_text())
    sizes = heading[2:-1]
    # The first row has times, and the others are ratios to it.
    times = {
        (name, threads): [1.0 if "µs" in cell else float(cell.split()[0]) for cell in cells[:-1]]
        for name, threads, *cells in rows
    }
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fabtrace", "font.size": 9})
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.3), sharey=True, layout="constrained")
    for panel, (threads, title) in zip(panels, PANELS.items(), strict=True):
        for place, (name, colour) in enumerate(COLOURS.items()):
            pairs = zip(times[name, threads], times["Socket", threads], strict=True)
            heights = [time / socket for time, socket in pairs]
            places = [index + (place - 0.5) * 0.4 for index in range(len(sizes))]
            panel.bar(places, heights, 0.4, color=colour, label=name)
        panel.set_xticks(range(len(sizes)), sizes)
        panel.set_title(title)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Time, where Socket's is 1")
    figure.suptitle("One all-reduce over tcp on loopback: shorter is faster")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(DOCS / "img/speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
