"""Draws the compared workloads as one SVG of bar charts."""

from workloads import Figures

PANELS = [
    ("small", "cpu_us", "CPU per request, 1 KB prompts", "µs"),
    ("long", "cpu_us", "CPU per request, 48 KB prompts", "µs"),
    ("single", "p50_us", "Median latency, one connection", "µs"),
    ("streams", "peak_mib", "Peak memory, 1,000 streams", "MiB"),
]
WIDTH, HEIGHT, LABELS, LONGEST_BAR, ROW = 420, 170, 110, 220, 24


def _panel(title: str, unit: str, values: dict[str, float]) -> str:
    parts = [f'<text x="16" y="26" font-weight="600" font-size="14">{title}</text>']
    for row, (router, value) in enumerate(values.items()):
        top, length = 40 + row * ROW, LONGEST_BAR * value / max(values.values())
        colour = {"baton": "#2563eb", "floor": "#d1d5db"}.get(router, "#94a3b8")
        parts += [
            f'<text x="{LABELS - 8}" y="{top + 13}" text-anchor="end">{router}</text>',
            f'<rect x="{LABELS}" y="{top}" width="{length:.0f}" height="17" fill="{colour}"/>',
            f'<text x="{LABELS + length + 6:.0f}" y="{top + 13}">{value:,.0f} {unit}</text>',
        ]
    return "\n".join(parts)


def svg(results: dict[str, dict[str, Figures]]) -> str:
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{2 * WIDTH}" height="{2 * HEIGHT}"'
        ' font-family="system-ui, sans-serif" font-size="12" fill="#111827">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    drawn = [panel for panel in PANELS if panel[0] in results]
    for at, (workload, figure, title, unit) in enumerate(drawn):
        values = {router: figures[figure] for router, figures in results[workload].items()}
        place = f"translate({at % 2 * WIDTH} {at // 2 * HEIGHT})"
        parts.append(f'<g transform="{place}">\n{_panel(title, unit, values)}\n</g>')
    return "\n".join([*parts, "</svg>\n"])
