"""Replays a day on a pool, a threshold rule and a fixed fleet, and draws the three runs as SVG."""

import json
import subprocess
import time
from pathlib import Path
from typing import Any

from plot import LINE_COLOURS, opening

SCALED = ["--autoscale", "2..16", "--startup", "3m"]
FLEETS = {
    "Baton's pools": SCALED,
    "Threshold rule": [*SCALED, "--scale-by", "threshold"],
    "Fixed 8 P, 4 D": ["--fleet", "8p4d", "--policy", "cache-aware", "--timeline"],
}
LEFT, RIGHT, PANEL, PLOT = 56, 640, 170, 120

Run = dict[str, Any]


def replay_all(baton: Path, trace: Path) -> list[Run]:
    print("pools")
    runs = []
    for name, flags in FLEETS.items():
        began, command = time.monotonic(), [str(baton), "replay", str(trace), "--json", *flags]
        run = json.loads(subprocess.check_output([*command, "--target-itl", "30ms"]))["runs"][0]
        print(
            f"  {name:28} in_target {run['within_target']:.3f}  failed {run['failed']}"
            f"  instances {run['mean_instances']:.2f}  took {time.monotonic() - began:.0f} s",
            flush=True,
        )
        runs.append(run)
    return runs


def panel(title: str, field: str, runs: list[Run], ticks: list[float], label: str) -> list[str]:
    """Values below the first tick are drawn on it."""
    hours: float = runs[0]["timeline"][-1]["start_seconds"] / 3600

    def x(hour: float) -> float:
        return LEFT + (RIGHT - LEFT) * hour / hours

    def y(value: float) -> float:
        return 30 + PLOT * (ticks[-1] - max(value, ticks[0])) / (ticks[-1] - ticks[0])

    parts = [f'<text x="16" y="18" font-weight="600" font-size="14">{title}</text>']
    for tick in ticks:
        parts += [
            f'<line x1="{LEFT}" x2="{RIGHT}" y1="{y(tick)}" y2="{y(tick)}" stroke="#e5e7eb"/>',
            f'<text x="{LEFT - 8}" y="{y(tick) + 4}" text-anchor="end">{tick:{label}}</text>',
        ]
    for hour in range(0, int(hours) + 1, 4):
        parts.append(
            f'<text x="{x(hour):.0f}" y="{PLOT + 46}" text-anchor="middle">{hour} h</text>'
        )
    colours = LINE_COLOURS if len(runs) > 1 else ["#4b5563"]
    for run, colour in reversed(list(zip(runs, colours, strict=False))):
        points = " ".join(
            f"{x(stretch['start_seconds'] / 3600):.0f},{y(stretch[field]):.0f}"
            for stretch in run["timeline"][:-1]
            if stretch[field] is not None
        )
        parts.append(
            f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>'
        )
    return parts


def svg(runs: list[Run]) -> str:
    peak = max(stretch["requests_per_second"] for stretch in runs[0]["timeline"])
    top = 2 * (int(peak / 2) + 1)
    panels = [
        panel("Requests a second", "requests_per_second", runs[:1], [0, top / 2, top], ".0f"),
        panel("Instances", "instances", runs, [0, 4, 8, 12, 16], ".0f"),
        panel("Requests in target (simulated)", "within_target", runs, [0.8, 0.9, 1], ".0%"),
    ]
    parts = opening(780, len(panels) * PANEL + 16)
    for row, drawn in enumerate(panels):
        parts += [f'<g transform="translate(0 {row * PANEL + 6})">', *drawn, "</g>"]
    for row, (name, colour) in enumerate(zip(FLEETS, LINE_COLOURS, strict=False)):
        place = f'x="{RIGHT + 16}" y="{PANEL + 50 + 22 * row}"'
        parts.append(f'<text {place} fill="{colour}">{name}</text>')
    return "\n".join([*parts, "</svg>\n"])
