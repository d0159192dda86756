"""What a router itself costs: the workloads, and one measurement of one router on each."""

import contextlib
import json
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace

from processes import (
    RIG_CORE,
    call,
    cpu_seconds,
    drive,
    free_ports,
    peak_mib,
    rig,
    running,
    wait_for,
)
from routers import BATON, Fleet, started

Figures = dict[str, float]


@dataclass(frozen=True)
class Workload:
    connections: int
    prompt_bytes: int
    tokens: int
    seconds: float = 3
    ramp_seconds: float = 0
    is_code: bool = False
    tenants: int = 0
    # With these, the engines are `baton sim`, since a mock P has no KV events or whole answers.
    simulator_flags: tuple[str, ...] = ()
    gap_ms: int = 0
    engines_per_role: int = 2
    scrapes_metrics: bool = False
    flags: tuple[str, ...] = ()


COMPARED = {
    "small": Workload(connections=32, prompt_bytes=1_000, tokens=8),
    "long": Workload(connections=32, prompt_bytes=48_000, tokens=8),
    "agent": Workload(connections=8, prompt_bytes=300_000, tokens=8, seconds=4, is_code=True),
    "single": Workload(connections=1, prompt_bytes=48_000, tokens=1, seconds=2),
    "streams": Workload(1_000, 48_000, tokens=100, seconds=4, ramp_seconds=3, gap_ms=40),
}

TENANTS = ("--set", "tenant_header=x-tenant")
_LONG = COMPARED["long"]
_SIMULATED = Workload(32, 8_000, tokens=8, simulator_flags=("--instant",))

# Baton alone, with each feature that is off by default. Each comes after its base line.
FEATURES = {
    "plain": _LONG,
    "tenants": replace(_LONG, tenants=4, flags=TENANTS),
    "plain-on-simulators": _SIMULATED,
    "elastic": replace(
        _SIMULATED,
        simulator_flags=("--instant", "--movable"),
        flags=("--set", "prefill_decode_split=elastic"),
    ),
    "kv-events": replace(_SIMULATED, simulator_flags=("--instant", "--kv-events")),
}

# Baton alone, at ten times the usual size. A stream takes two file descriptors, and 9,800 streams
# fit under the common hard limit of 20,000.
SCALED = {
    "many-streams": Workload(9_800, 48_000, tokens=15, seconds=11, ramp_seconds=10, gap_ms=1_000),
    "huge-prompts": Workload(connections=32, prompt_bytes=480_000, tokens=8),
    "many-tenants": replace(_LONG, tenants=1_000, flags=TENANTS),
    "few-endpoints": Workload(1, 48_000, tokens=1, seconds=10, scrapes_metrics=True),
    "many-endpoints": Workload(
        1, 48_000, tokens=1, seconds=10, engines_per_role=500, scrapes_metrics=True
    ),
    "short-queue": Workload(
        128, 1_000, tokens=8, seconds=5, ramp_seconds=1, flags=("--set", "batch_cap=16")
    ),
    "full-queue": Workload(
        4_096, 1_000, tokens=8, seconds=5, ramp_seconds=1, flags=("--set", "batch_cap=16")
    ),
}


@contextlib.contextmanager
def mock_engines(
    prefill: int, decode: int, gap_ms: int = 0, speed: float | None = None
) -> Iterator[Fleet]:
    ports = free_ports(prefill + decode)
    command = rig(
        "engines", port=ports[0], prefill=prefill, decode=decode, gap_ms=gap_ms, speed=speed
    )
    with running(command, RIG_CORE):
        wait_for(ports[-1], "/health")
        yield Fleet(ports[:prefill], ports[prefill:])


@contextlib.contextmanager
def _simulated_pair(flags: tuple[str, ...]) -> Iterator[Fleet]:
    ports = free_ports(2)
    with contextlib.ExitStack() as stack:
        for role, port in zip(["prefill", "decode"], ports, strict=True):
            command = [BATON, "sim", "--model=m", f"--role={role}", f"--listen=127.0.0.1:{port}"]
            stack.enter_context(running([*command, *flags], RIG_CORE))
            wait_for(port, "/health")
        yield Fleet(ports[:1], ports[1:])


@contextlib.contextmanager
def _scraped_every_second(port: int) -> Iterator[None]:
    done = threading.Event()

    def scrape() -> None:
        while not done.wait(1):
            call(port, "/metrics")

    threading.Thread(target=scrape, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def seen_by(fleet: Fleet) -> Figures:
    seen: Figures = json.loads(call(fleet.decode[0], "/rig")[1])
    return seen


def cost(name: str, load: Workload) -> Figures:
    with contextlib.ExitStack() as stack:
        fleet = stack.enter_context(
            _simulated_pair(load.simulator_flags)
            if load.simulator_flags
            else mock_engines(load.engines_per_role, load.engines_per_role, load.gap_ms)
        )
        router = stack.enter_context(started(name, fleet, "round_robin", load.flags))
        on_mocks = not load.simulator_flags
        warm_up = Workload(connections=4, prompt_bytes=1_000, tokens=1, seconds=0.3)
        drive("load", port=router.port, counts_tokens=on_mocks, **vars(warm_up))
        if load.scrapes_metrics:
            stack.enter_context(_scraped_every_second(router.admin_port))
        before = cpu_seconds(router.pid)
        result = drive("load", port=router.port, counts_tokens=on_mocks, **vars(load))
        return {
            "cpu_us": (cpu_seconds(router.pid) - before) * 1e6 / max(result["ok"], 1),
            "p50_us": result["p50"] * 1e6,
            "p99_us": result["p99"] * 1e6,
            "peak_mib": peak_mib(router.pid),
            "ok": result["ok"],
            "failed": result["failed"],
            "unpaired": seen_by(fleet)["unpaired"] if on_mocks else 0,
        }
