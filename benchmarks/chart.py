"""Each figure that has a target, as a share of that target, in SVG."""

import itertools
from collections.abc import Iterator, Sequence
from html import escape

from benchmarks.report import Run, middle, repeats
from benchmarks.rows import AnyRow, Row, missed

# Mid-tones, each with a contrast of about 4 to 1 on both white and near-black. An image cannot
# learn the colour of the page that it is on.
_TEXT, _MET, _MISSED = "#747d88", "#2f7de1", "#cf5c13"
_WIDTH, _LINE = 800, 19
_BARS_AT, _TARGET_WIDTH, _FIGURES_AT = 400, 120, 665
_LONGEST_BAR = 1.75
"""In targets. A longer one is cut off there, and ends in a point."""
_LONGEST_LABEL = 52


def chart(runs: Sequence[Run]) -> str:
    """A bar is the median of the runs, and its whisker goes from the best to the worst."""
    targeted = [rows for rows in repeats(runs) if middle(rows).target]
    parts, y, target_at = [], 14, _BARS_AT + _TARGET_WIDTH
    parts += [
        _text(target_at, y, "target", anchor="middle"),
        _text(_FIGURES_AT, y, "measured", anchor="end"),
        _text(_WIDTH - 8, y, "at most", anchor="end"),
    ]
    for work, group in itertools.groupby(targeted, lambda rows: rows[0].work):
        y += _LINE + 5
        members = list(group)
        inline = len(members) == 1 and len(work + _against(members[0][0])) <= _LONGEST_LABEL
        parts.append(_text(8, y, work, bold=True, then=_against(members[0][0]) if inline else ""))
        for rows in members:
            if not inline:
                y += _LINE
                parts.append(_text(20, y, _against(rows[0])))
            parts += _bar(rows, y)
    parts.append(f'<path d="M{target_at} 20V{y + 6}" stroke="{_TEXT}" stroke-dasharray="3 2"/>')
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" viewBox="0 0 {_WIDTH} {y + 12}" '
        f'role="img" font-family="system-ui, sans-serif" font-size="12" fill="{_TEXT}">\n'
        "<title>Each measurement against its target. Shorter is better.</title>\n"
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def _against(row: AnyRow) -> str:
    if not isinstance(row, Row):
        return row.contender
    return f"{row.contender.removeprefix('pinfold').lstrip(', ')} ÷ {row.peer}".strip()


def _bar(rows: Sequence[AnyRow], y: int) -> Iterator[str]:
    row = middle(rows)
    target, colour = row.target, _MISSED if missed(row) else _MET
    assert target
    best, length, worst = (
        round(min(max(each.figure / target, 0), _LONGEST_BAR) * _TARGET_WIDTH)
        for each in (rows[0], row, rows[-1])
    )
    end = "l6 5.5l-6 5.5" if row.figure / target > _LONGEST_BAR else "v11"
    yield f'<path d="M{_BARS_AT} {y - 10}h{max(length, 1)}{end}H{_BARS_AT}z" fill="{colour}"/>'
    if best < worst:
        whisker = f"M{_BARS_AT + best} {y - 12}v15m0-7.5H{_BARS_AT + worst}m0-7.5v15"
        yield f'<path d="{whisker}" stroke="{_TEXT}" fill="none"/>'
    yield _text(_FIGURES_AT, y, row.spell(row.figure), anchor="end", bold=True, colour=colour)
    if missed(row):
        yield _text(_FIGURES_AT + 8, y, "missed", colour=colour)
    yield _text(_WIDTH - 8, y, row.spell(target), anchor="end")


def _text(
    x: int,
    y: int,
    text: str,
    *,
    anchor: str = "",
    bold: bool = False,
    colour: str = "",
    then: str = "",
) -> str:
    style = {"text-anchor": anchor, "font-weight": "600" if bold else "", "fill": colour}
    attributes = "".join(f' {name}="{value}"' for name, value in style.items() if value)
    rest = f'<tspan font-weight="400"> {escape(then)}</tspan>' if then else ""
    return f'<text x="{x}" y="{y}"{attributes}>{escape(text.replace("`", ""))}{rest}</text>'
