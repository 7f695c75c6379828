"""Write the results into the manual: its tables, and the chart."""

from benchmarks import checkpoints
from benchmarks.rig import HERE
from benchmarks.transfers import OPERATIONS, TARGETS
from docs.blocks import fill, table

PAGE, CHART = HERE.parent / "docs/performance.md", HERE.parent / "docs/performance.svg"
README, RUN_PAGE = HERE.parent / "README.md", HERE.parent / "docs/run.md"

_COLOURS = {"runsync": "#0b62d6", "s5cmd": "#8c959f", "rclone": "#b6bec7", "restic": "#57606a"}
_FIGURES = [*((op, "seconds") for op in OPERATIONS), ("step", "sent_mb")]
_HEADLINES = ("link/session", "link/files", "link/blobs")


def write(results):
    cells = {cell: results[cell] for cell in TARGETS if len(results.get(cell, ())) > 1}
    others = [row for rows in results.values() if isinstance(rows, list) for row in rows]
    fill(PAGE, "ratios", _ratios(cells))
    fill(PAGE, "figures", _figures(cells))
    fill(PAGE, "others", table(["", "measured", "target, at most"], map(limit_row, others)))
    fill(PAGE, "checkpoints", _checkpoints(results))
    fill(RUN_PAGE, "day", _day(results["checkpoints/50"]["runsync"]))
    fill(README, "headline", _headline(cells))
    CHART.write_text(_chart(cells))


def limit_row(row):
    what, figure, unit, limit = row
    digits = 2 if figure < 10 and unit else 0
    shown = f"{figure:.{digits}f} {unit}".strip()
    if limit is None:
        return [what, shown, ""]
    return [what, shown if figure <= limit else f"**{shown}**", f"{limit:.{digits}f} {unit}"]


def _best_peer(cell, operation, figure):
    return min((by[operation][figure], name) for name, by in cell.items() if name != "runsync")


def _ratios(cells):
    def ratio(cell, operation, figure, target):
        if not (best := _best_peer(cell, operation, figure)[0]):
            return ""
        value = round(cell["runsync"][operation][figure] / best, 2)
        if target is None:
            return f"{value:.2f}"
        return f"{value:.2f} ({target})" if value <= target else f"**{value:.2f}** ({target})"

    rows = (
        [name, *(ratio(cell, *f, t) for f, t in zip(_FIGURES, TARGETS[name], strict=True))]
        for name, cell in cells.items()
    )
    return table(["", *OPERATIONS, "MB sent by step"], rows)


def _figures(cells):
    rows = (
        [
            name * (tool == "runsync"),
            tool,
            *(f"{by[op]['seconds']:.2f}" for op in OPERATIONS),
            *(f"{by[op]['sent_mb']:.1f}" if by[op]["sent_mb"] else "" for op in OPERATIONS[:2]),
            f"{max(by[op]['peak_mb'] for op in OPERATIONS):.0f}",
            str(by["rounds"]),
        ]
        for name, cell in cells.items()
        for tool, by in cell.items()
    )
    heads = ["", "", "push s", "step s", "pull s", "push MB", "step MB", "peak MB", "runs"]
    return table(heads, rows)


def _checkpoints(results):
    cells = {size: results[cell] for cell, size in checkpoints.SIZES.items() if cell in results}

    def shown(cell, figure, digits):
        own, peer = (f"{cell[tool][figure]:,.{digits}f}" for tool in ("runsync", "litestream"))
        if (limit := checkpoints.targets(cell).get(figure)) is None:
            return own, peer
        own = own if cell["runsync"][figure] <= limit else f"**{own}**"
        return f"{own} ({limit:,.{digits}f})", peer

    rows = (
        [title, *(text for cell in cells.values() for text in shown(cell, figure, digits))]
        for figure, (title, digits) in checkpoints.FIGURES.items()
    )
    heads = (f"{tool}, {size} MB" for size in cells for tool in ("runsync", "litestream"))
    return table(["Per turn", *heads], rows)


def _day(turn):
    """A day in which every checkpoint has a turn to save."""

    def row(seconds):
        count = 24 * 3600 // seconds
        sizes = (f"{count * turn[way] / 1e6:.1f}" for way in ("sent_kb", "received_kb"))
        return [
            f"`{seconds}s`",
            f"{count:,}",
            f"{round(count * turn['requests'], -3):,.0f}",
            *sizes,
        ]

    return table(
        ["`--every`", "Checkpoints", "Requests", "GB sent", "GB read back"], map(row, (2, 30))
    )


def _headline(cells):
    def versus(cell, operation):
        seconds, peer = _best_peer(cell, operation, "seconds")
        return f"{cell['runsync'][operation]['seconds']:.1f} s ({peer} {seconds:.1f})"

    names = {"session": "550 MB database", "files": "20,000 files", "blobs": "1 GB, incompressible"}
    rows = (
        [names[name.partition("/")[2]], *(versus(cells[name], op) for op in OPERATIONS)]
        for name in _HEADLINES
        if name in cells
    )
    return table(["", "first push", "push after 1% more work", "pull"], rows)


def _chart(cells):
    """A panel for each cell and operation, scaled to its own slowest contender."""
    shapes = ['<rect width="100%" height="100%" fill="#fff"/>']

    def text(x, y, words, weight="normal"):
        shapes.append(f'<text x="{x:.0f}" y="{y}" font-weight="{weight}">{words}</text>')

    for column, operation in enumerate(OPERATIONS):
        text(190 + 230 * column, 18, f"{operation}, seconds", "bold")
    for row, (name, cell) in enumerate(cells.items()):
        text(8, 42 + 72 * row, name.replace("/", ", "), "bold")
        for line, (tool, by) in enumerate(cell.items()):
            y = 32 + 72 * row + 15 * line
            text(130, y + 10, tool)
            for column, operation in enumerate(OPERATIONS):
                seconds, x = by[operation]["seconds"], 190 + 230 * column
                width = 175 * seconds / max(each[operation]["seconds"] for each in cell.values())
                bar = f'x="{x}" y="{y}" width="{width:.0f}" height="12" fill="{_COLOURS[tool]}"'
                shapes.append(f"<rect {bar}/>")
                text(x + width + 4, y + 10, f"{seconds:.2f}")
    frame = f'width="880" height="{32 + 72 * len(cells)}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *shapes, "</svg>\n"])
