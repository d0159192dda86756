"""Draws the results as SVG: bars for the costs, and lines for the share in target."""

from workloads import Figures

PANELS = [
    ("small", "cpu_us", "CPU per request, 1 KB prompts", "µs"),
    ("long", "cpu_us", "CPU per request, 48 KB prompts", "µs"),
    ("agent", "cpu_us", "CPU per request, 300 KB of code", "µs"),
    ("streams", "peak_mib", "Peak memory, 1,000 streams", "MiB"),
]
WIDTH, HEIGHT, LABELS, LONGEST_BAR, ROW = 420, 170, 110, 220, 24
LINE_COLOURS = ["#2563eb", "#d97706", "#059669", "#9333ea"]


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


def opening(width: int, height: int) -> list[str]:
    return [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
        ' font-family="system-ui, sans-serif" font-size="12" fill="#111827">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]


def svg(results: dict[str, dict[str, Figures]]) -> str:
    parts = opening(2 * WIDTH, 2 * HEIGHT)
    drawn = [panel for panel in PANELS if panel[0] in results]
    for at, (workload, figure, title, unit) in enumerate(drawn):
        values = {router: figures[figure] for router, figures in results[workload].items()}
        place = f"translate({at % 2 * WIDTH} {at // 2 * HEIGHT})"
        parts.append(f'<g transform="{place}">\n{_panel(title, unit, values)}\n</g>')
    return "\n".join([*parts, "</svg>\n"])


def overload_svg(by_rate: dict[float, dict[str, Figures]]) -> str:
    left, right, top, bottom = 60, 500, 50, 290
    lowest, highest = min(by_rate), max(by_rate)
    xs = {rate: left + (right - left) * (rate - lowest) / (highest - lowest) for rate in by_rate}
    parts = [
        *opening(660, 340),
        '<text x="16" y="26" font-weight="600" font-size="14">'
        "Requests in target on 9 P and 3 D (simulated)</text>",
        f'<text x="{(left + right) / 2}" y="{bottom + 38}" text-anchor="middle">'
        "Load, as a multiple of the trace's recorded rate</text>",
    ]
    for percent in range(0, 101, 25):
        y = bottom - (bottom - top) * percent / 100
        parts += [
            f'<line x1="{left}" x2="{right}" y1="{y}" y2="{y}" stroke="#e5e7eb"/>',
            f'<text x="{left - 10}" y="{y + 4}" text-anchor="end">{percent}%</text>',
        ]
    for rate, x in xs.items():
        parts.append(f'<text x="{x:.0f}" y="{bottom + 18}" text-anchor="middle">{rate}</text>')
    for row, (router, colour) in enumerate(zip(by_rate[lowest], LINE_COLOURS, strict=False)):
        points = " ".join(
            f"{x:.0f},{bottom - (bottom - top) * by_rate[rate][router]['in_target']:.0f}"
            for rate, x in xs.items()
        )
        parts += [
            f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2.5"/>',
            f'<text x="{right + 24}" y="{top + 4 + row * ROW}" fill="{colour}">{router}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
