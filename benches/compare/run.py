#!/usr/bin/env python3
"""Runs Baton beside its peers on mock fleets: the router on core 0, engines and load on core 1.

It builds and installs what it needs, and wants Linux with nothing else busy. Machines are noisy,
so compare figures only within one run. Without PART, it runs every part whose trace is given.
"""

import argparse
import resource
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import day
import plot
from goodput import Traffic, beside_a_flood, one_prompt_at_a_time, stepped
from processes import WORK
from routers import BATON, PEER_POLICIES, PEERS, ROUTERS, install
from workloads import COMPARED, FEATURES, SCALED, Figures, cost

OVERLOAD_RATES = [2, 2.6, 3.2, 4]
ELASTIC = ("--set=prefill_decode_split=elastic",)
MOVABLE = (*ELASTIC, "--movable")

Runs = dict[str, Callable[[], Figures]]


def compare(title: str, runs: Runs, rounds: int = 1) -> dict[str, Figures]:
    """Prints each figure's median. The runs take turns, so that drift touches all of them alike."""
    measured = [{label: run() for label, run in runs.items()} for _ in range(rounds)]
    print(title)
    summary = {}
    for label in runs:
        results = [results[label] for results in measured]
        medians = {
            name: statistics.median(result[name] for result in results) for name in results[0]
        }
        # A median would hide a run that failed.
        summary[label] = medians | {"failed": sum(result["failed"] for result in results)}
        shown = (
            f"{name} {value:.{0 if value >= 100 else 3}f}" for name, value in summary[label].items()
        )
        print(f"  {label:38}", "  ".join(shown), flush=True)
    return summary


def costs(args: argparse.Namespace) -> None:
    results = {
        name: compare(name, {it: partial(cost, it, load) for it in args.routers}, args.rounds)
        for name, load in COMPARED.items()
    }
    if args.plots:
        (args.plots / "performance.svg").write_text(plot.svg(results))


def features(args: argparse.Namespace) -> None:
    runs: Runs = {name: partial(cost, "baton", load) for name, load in FEATURES.items()}
    compare("features", runs, args.rounds)


def scale(_: argparse.Namespace) -> None:
    compare("scale", {name: partial(cost, "baton", load) for name, load in SCALED.items()})


def first_token(args: argparse.Namespace) -> None:
    traffic = Traffic(args.conversations, count=6_000, rate=2.4)
    compare("first-token", {"baton": partial(one_prompt_at_a_time, "baton", traffic)})


def _best_policy(peer: str, trace: Path) -> str:
    traffic = Traffic(trace, count=1_000, rate=OVERLOAD_RATES[1])
    runs: Runs = {it: partial(stepped, peer, traffic, policy=it) for it in PEER_POLICIES[peer]}
    tried = compare(f"policies of {peer}", runs)
    return max(tried, key=lambda policy: tried[policy]["in_target"])


def overload(args: argparse.Namespace) -> None:
    # The stepped engines speak vLLM's protocol, and sglang-router speaks only SGLang's.
    routers = [name for name in args.routers if name not in ("floor", "sglang-router")]
    policies = {it: _best_policy(it, args.conversations) if it in PEERS else "" for it in routers}
    by_rate = {}
    for rate in OVERLOAD_RATES:
        traffic = Traffic(args.conversations, count=4_000, rate=rate)
        runs: Runs = {it: partial(stepped, it, traffic, policy=policies[it]) for it in routers}
        by_rate[rate] = compare(f"overload at rate {rate}", runs)
    if args.plots:
        (args.plots / "overload.svg").write_text(plot.overload_svg(by_rate))


def _splits(title: str, traffic: Traffic, wrong: list[int], best: int) -> None:
    runs: Runs = {f"{best} P, fixed": partial(stepped, "baton", traffic, best)}
    for prefill in wrong:
        for label, flags in {"fixed": (), "elastic": ELASTIC, "movable": MOVABLE}.items():
            runs[f"{prefill} P, {label}"] = partial(stepped, "baton", traffic, prefill, flags=flags)
    compare(title, runs)


def split(args: argparse.Namespace) -> None:
    _splits("split", Traffic(args.conversations, count=4_000, rate=2), wrong=[6, 11], best=9)


def agents_split(args: argparse.Namespace) -> None:
    _splits("agents-split", Traffic(args.agents, count=2_000, rate=2), wrong=[8], best=0)


def flood(args: argparse.Namespace) -> None:
    as_tenants = partial(beside_a_flood, args.conversations)
    compare("flood", {"tenants": as_tenants, "no tenants": partial(as_tenants, flags=())})


def pools(args: argparse.Namespace) -> None:
    runs = day.replay_all(BATON, args.day)
    if args.plots:
        (args.plots / "pools.svg").write_text(day.svg(runs))


# Each part, with the trace that it needs.
PARTS: dict[str, tuple[Callable[[argparse.Namespace], None], str | None]] = {
    "costs": (costs, None),
    "features": (features, None),
    "scale": (scale, None),
    "first-token": (first_token, "conversations"),
    "overload": (overload, "conversations"),
    "split": (split, "conversations"),
    "agents-split": (agents_split, "agents"),
    "flood": (flood, "conversations"),
    "pools": (pools, "day"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--conversations", type=Path, help="a trace in Mooncake's format")
    parser.add_argument("--agents", type=Path, help="the same, of coding agents")
    parser.add_argument("--day", type=Path, help="the same, a day long")
    parser.add_argument("--routers", nargs="+", choices=ROUTERS, default=ROUTERS)
    parser.add_argument("--rounds", type=int, default=3, help="for the costs and the features")
    parser.add_argument("--plots", type=Path, help="the folder for the SVG files")
    args = parser.parse_args()
    possible = [name for name, (_, trace) in PARTS.items() if not trace or vars(args)[trace]]
    for name in set(args.parts) - set(possible):
        parser.error(f"{name} needs --{PARTS[name][1]}" if name in PARTS else f"no part {name}")

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    WORK.mkdir(parents=True, exist_ok=True)
    install(["baton", *args.routers])
    for name in args.parts or possible:
        PARTS[name][0](args)


if __name__ == "__main__":
    main()
