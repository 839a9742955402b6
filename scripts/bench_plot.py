"""Draws each ratio that has a target as a bar, in SVG."""

from html import escape

from bench_table import Line

WIDTH, MARGIN, ROW_HEIGHT = 920, 20, 17
# Where the bars start, and the length of a ratio of 1. A longer bar is cut at LONGEST.
LEFT, UNIT, LONGEST = 330, 130, 2.5
# Okabe and Ito's blue and vermilion, which colour-blind readers can tell apart.
COLOURS = {"met": "#0072b2", "MISSED": "#d55e00"}
LEGEND = f"Shorter is better. The black mark is the target, and bars are cut at {LONGEST}x."


def text(x: float, y: int, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(words)}</text>'


def bar(y: int, line: Line, ratio: float, target: float) -> list[str]:
    length, mark = min(ratio, LONGEST) * UNIT, LEFT + target * UNIT
    verdict = line.verdict()
    figure = f"{ratio:.2f}x {line.other}, {verdict.lower()}"
    return [
        text(LEFT - 8, y, line.label, 'text-anchor="end"'),
        f'<rect x="{LEFT}" y="{y - 11}" width="{length:.1f}" height="13" fill="{COLOURS[verdict]}"/>',
        f'<path d="M{mark:.1f} {y - 13}v{ROW_HEIGHT}" stroke="black" stroke-width="2"/>',
        text(max(LEFT + length, mark) + 6, y, figure),
    ]


def draw(tables: dict[str, list[Line]]) -> str:
    """`tables` has the lines under each title."""
    y = MARGIN + 12
    parts = [
        text(MARGIN, y, "Weft's ratios and their targets", 'font-size="17" font-weight="bold"')
    ]
    y += ROW_HEIGHT + 3
    parts.append(text(MARGIN, y, f"{LEGEND} No figure is from EFA hardware.", 'fill="#555"'))
    for title, lines in tables.items():
        judged = [(it, it.ratio, it.target) for it in lines if it.ratio is not None and it.target]
        if judged:
            y += 2 * ROW_HEIGHT
            parts.append(text(MARGIN, y, title, 'font-weight="bold"'))
            y += 4
        for row in judged:
            y += ROW_HEIGHT
            parts += bar(y, *row)
    height = y + MARGIN
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        f'viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12">'
    )
    return "\n".join(
        [opening, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"]
    )
