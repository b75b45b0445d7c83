"""Draw the results of race.py as an SVG chart, with a panel for each of its JSON files."""

import argparse
import json
import math
import statistics
from html import escape
from pathlib import Path

LABELS, PANEL, GAP = 180, 300, 36  # widths
TOP, ROW, BAR = 78, 24, 15  # heights
INK, FAINT, WIN, LOSS = "#24292f", "#d8dee4", "#2f6fde", "#cf5c36"
MEAN = "Geometric mean"


def ratios(race):
    """For each row, (the tuned ratio or else the untuned one, the untuned one)."""
    speedups = {name: result["speedups"] for name, result in race["models"].items()}
    found = {name: (x.get("tuned", x["untuned"]), x["untuned"]) for name, x in speedups.items()}
    own = {name: pair for name, pair in found.items() if "@" not in name}
    mean = {MEAN: tuple(map(statistics.geometric_mean, zip(*own.values())))} if own else {}
    return own | mean | found


def text(x, y, words, anchor="start", bold=False):
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{weight}>{escape(words)}</text>'


def line(x, top, bottom, colour, width=1):
    return f'<path d="M{x:.1f} {top:.1f}V{bottom:.1f}" stroke="{colour}" stroke-width="{width}"/>'


def panel(left, title, rows, names, most):
    scale, bottom = PANEL / most, TOP + ROW * len(names)
    yield text(left, TOP - 10, title, bold=True)
    for tick in range(math.floor(most) + 1):
        yield line(left + tick * scale, TOP, bottom, FAINT)
        yield text(left + tick * scale, bottom + 16, f"{tick}x", "middle")
    for row, name in enumerate(names):
        if name in rows:
            (best, untuned), y = rows[name], TOP + ROW * row + (ROW - BAR) / 2
            colour = LOSS if best < 1 else INK if name == MEAN else WIN
            yield f'<rect x="{left}" y="{y}" width="{best * scale:.1f}" height="{BAR}" fill="{colour}"/>'
            if untuned != best:
                centre = f'cx="{left + untuned * scale:.1f}" cy="{y + BAR / 2}"'
                yield f'<circle {centre} r="3" fill="white" stroke="{INK}"/>'
            end = left + max(best, untuned, 1) * scale + 7
            yield text(end, y + BAR - 3, f"{best:.2f}", bold=name == MEAN)
    yield line(left + scale, TOP, bottom, INK, 1.5)


def chart(races):
    panels = list(map(ratios, races))
    names = list(dict.fromkeys(name for rows in panels for name in rows))
    most = 1.16 * max(1, *(ratio for rows in panels for pair in rows.values() for ratio in pair))
    width, height = LABELS + len(panels) * (PANEL + GAP), TOP + ROW * len(names) + 28
    changed = any(best != untuned for rows in panels for best, untuned in rows.values())
    note = "A dot marks the untuned speed, where tuning changed a schedule." if changed else "Untuned."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" fill="{INK}" '
        f'viewBox="0 0 {width} {height}" font-family="Helvetica, Arial, sans-serif" font-size="13">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        text(12, 22, "Speed over the faster of ONNX Runtime and OpenVINO", bold=True),
        text(12, 41, f"{races[0]['cpu']}. {note}"),
    ]
    for row, name in enumerate(names):
        parts.append(text(LABELS - 10, TOP + ROW * row + 16, name.replace("@", ", "), "end", name == MEAN))
    for number, (race, rows) in enumerate(zip(races, panels)):
        title = f"{race['threads']} thread" + "s" * (race["threads"] > 1)
        title += ", dynamic shapes" if race.get("dynamic") else ", fixed shapes"
        parts += panel(LABELS + number * (PANEL + GAP), title, rows, names, most)
    return "\n".join([*parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("--output", type=Path, required=True, metavar="SVG")
    args = parser.parse_args()
    args.output.write_text(chart([json.loads(path.read_text()) for path in args.races]))


if __name__ == "__main__":
    main()
