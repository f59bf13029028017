"""Draws the README's table of speed as docs/speed.svg: `python docs/build_chart.py`."""

from html import escape
from itertools import cycle
from pathlib import Path

DOCS = Path(__file__).parent
COLOURS = "#2f81f7", "#d9822b"
LEFT, WIDTH, BAR, LINE = 80, 480, 14, 20


def ratios():
    """For each row of the table, its label and its ratios by workload."""
    section = (DOCS.parent / "README.md").read_text("utf-8").partition("## Speed")[2].partition("\n## ")[0]
    lines = [line.replace("`", "").split("|")[1:-1] for line in section.splitlines() if line.startswith("|")]
    (_, *workloads), _, *rows = [[cell.strip() for cell in line] for line in lines]
    return {label: {name: float(cell) for name, cell in zip(workloads, row) if cell} for label, *row in rows}


def text(x, y, words, anchor="start"):
    return f'<text x="{x:.0f}" y="{y + 11}" text-anchor="{anchor}">{escape(words)}</text>'


def chart():
    groups, parts, y = ratios(), [], 4
    unit = WIDTH / max(ratio for group in groups.values() for ratio in group.values())
    for (label, group), colour in zip(groups.items(), cycle(COLOURS)):
        parts.append(text(0, y, label))
        top = y = y + LINE + 4
        for name, ratio in group.items():
            parts.append(
                f'<rect x="{LEFT}" y="{y}" width="{ratio * unit:.0f}" height="{BAR}" fill="{colour}"/>'
            )
            parts += text(LEFT - 8, y, name, "end"), text(LEFT + ratio * unit + 6, y, f"{ratio:g}")
            y += LINE
        parts.append(f'<path d="M{LEFT + unit:.0f} {top - 4}V{y}" stroke="#848d97" stroke-dasharray="3"/>')
        parts.append(text(LEFT + unit, y, "the peer", "middle"))
        y += LINE + 8
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDTH + 40}" height="{y}"'
    return "\n".join([f'{head} font-family="sans-serif" font-size="13" fill="#848d97">', *parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(chart(), "utf-8")
