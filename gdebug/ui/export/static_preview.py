"""A still picture and a summary of the page, for where widgets do not run. It needs no Graphviz."""

import base64
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from html import escape
from typing import Any

from gdebug.tables import counted, format_bytes

_MOST_ROWS = 13
_ROW, _WIDTH, _CARD = 34, 380, 290
_SIGNS = {"added": ("+", "#1a7f37"), "changed": ("~", "#b25e00"), "removed": ("−", "#cf3640")}
_Json = Mapping[str, Any]


@dataclass
class _Row:
    label: str
    nodes: list[dict[str, Any]] = field(default_factory=list)
    is_box: bool = False


def summary(documents: _Json) -> list[str]:
    left, right = documents["left"], documents["right"]
    counts = f"{documents['state']['title']}: {counted(left['count'], 'node')} {left['name']}"
    lines = [counts + (f", {right['count']:,} {right['name']}." if right else ".")]
    if error := documents["status"].get("error"):
        lines.append(f"The optimizer failed: {error[:300]}")
    effects = (documents["attribution"] or {}).get("effects", {})
    largest = sorted(effects, key=lambda name: -abs((effects[name] or {}).get("nodes", 0)))
    if largest:
        more = f" and {len(largest) - 6} more" if len(largest) > 6 else ""
        lines.append(f"Passes that fired: {', '.join(largest[:6])}{more}.")
    for name in ("compare", "blame"):
        lines += [found["headline"] for found in (documents[name] or {}).values()]
    if found := documents["recompute"] or (documents["memory"] or {}).get("optimized"):
        lines.append(f"Predicted peak: {format_bytes(found['peak_bytes'])}.")
    return lines


def preview_html(documents: _Json, name: str, picture: str) -> str:
    """`name` is the class by which the live page hides it."""
    lines = summary(documents)
    source = base64.b64encode(picture.encode()).decode()
    return (
        f'<div class="{name}"><p><strong>{escape(lines[0])}</strong><br>'
        f"{''.join(f'{escape(line)}<br>' for line in lines[1:])}"
        "<em>This is a still picture. Run the cell again for the debugger.</em></p>"
        f'<img alt="The exported and the optimized graph" src="data:image/svg+xml;base64,{source}">'
        "</div>"
    )


def preview_svg(documents: _Json) -> str:
    diff, parts, tallest = documents["diff"] or {}, [], 0
    sides = [(side, documents[side]) for side in ("left", "right") if documents[side]]
    for at, (side, graph) in enumerate(sides):
        rows = _rows(graph)
        tallest = max(tallest, len(rows))
        title = f"{escape(graph['name'].capitalize())} · {counted(graph['count'], 'node')}"
        heading = f'<text x="20" y="26" font-weight="bold">{title}</text>'
        drawn = _edges(rows) + _cards(rows, diff.get(side, {}))
        parts.append(f'<g transform="translate({at * _WIDTH})">{heading}{drawn}</g>')
    size = f'width="{len(sides) * _WIDTH}" height="{52 + tallest * _ROW}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" '
        f'fill="#1c2430"><rect {size} rx="8" fill="#f7f8fa"/>{"".join(parts)}</svg>'
    )


def _rows(graph: _Json) -> list[_Row]:
    """Boxes are opened, the largest first, for as long as the rows fit."""
    boxes = graph["boxes"]
    nodes = [node for node in graph["nodes"] if "step" in node and not node.get("constant")]
    known: dict[int | None, tuple[int, ...]] = {None: ()}
    for at, box in enumerate(boxes):
        known[at] = (*known.get(box.get("parent"), ()), at)

    def grouped(inside: list[dict[str, Any]], depth: int) -> dict[int | str, _Row]:
        rows: dict[int | str, _Row] = {}
        for node in inside:
            path = known[node.get("box")]
            if len(path) <= depth:
                rows[node["name"]] = _Row(node["op"], [node])
            elif path[depth] in rows:
                rows[path[depth]].nodes.append(node)
            else:
                rows[path[depth]] = _Row(boxes[path[depth]]["label"], [node], is_box=True)
        return rows

    rows, tried = grouped(nodes, 0), {at for at, box in enumerate(boxes) if box["kind"] == "repeat"}
    while len(rows) <= _MOST_ROWS and (
        closed := [at for at in rows if isinstance(at, int) and at not in tried]
    ):
        box = max(closed, key=lambda at: len(rows[at].nodes))
        tried.add(box)
        inner = grouped(rows[box].nodes, len(known[box]))
        if len(rows) - 1 + len(inner) <= _MOST_ROWS:
            rows = {at: row for at, row in rows.items() if at != box} | inner
    found = sorted(rows.values(), key=lambda row: row.nodes[0]["step"])
    if len(found) <= _MOST_ROWS:
        return found
    rest = _Row("…", [node for row in found[_MOST_ROWS - 2 : -1] for node in row.nodes], True)
    return [*found[: _MOST_ROWS - 2], rest, found[-1]]


def _edges(rows: list[_Row]) -> str:
    makers = {value: at for at, row in enumerate(rows) for n in row.nodes for value in n["outputs"]}
    reads = ((at, value) for at, row in enumerate(rows) for n in row.nodes for value in n["inputs"])
    links = {(makers[value], at) for at, value in reads if makers.get(value, at) < at}
    paths = []
    for start, end in sorted(links):
        top, bottom = (55 + at * _ROW for at in (start, end))
        if end == start + 1:
            paths.append(f"M{20 + _CARD // 2},{top}V{bottom}")
        else:
            reach = 30 + _CARD + min(8 * (end - start), 60)
            paths.append(
                f"M{20 + _CARD},{top}C{reach},{top} {reach},{bottom} {20 + _CARD},{bottom}"
            )
    return f'<path d="{"".join(paths)}" fill="none" stroke="#97a2b1"/>'


def _cards(rows: list[_Row], states: Mapping[str, str]) -> str:
    cards = []
    for at, row in enumerate(rows):
        tally = Counter(states.get(node["name"]) for node in row.nodes)
        marks = "".join(
            f'<tspan fill="{colour}"> {sign}{tally[state] if row.is_box else " " + state}</tspan>'
            for state, (sign, colour) in _SIGNS.items()
            if tally[state]
        )
        label = "".join(filter(str.isprintable, row.label))
        label = escape(label if len(label) <= 19 else f"{label[:18]}…")
        cards.append(
            f'<g transform="translate(20,{43 + at * _ROW})">'
            f'<rect width="{_CARD}" height="24" rx="6" stroke="#97a2b1" '
            f'fill="{"#fff" if row.is_box else "#e8effd"}"/>'
            f'<text x="10" y="16" font-weight="bold">{label}</text>'
            f'<text x="{_CARD - 10}" y="16" text-anchor="end" fill="#5f6b7a" font-size="11">'
            f"{counted(len(row.nodes), 'node') if row.is_box else ''}{marks}</text></g>"
        )
    return "".join(cards)
