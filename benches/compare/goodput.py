"""What a router's scheduling gains: a trace played on engines that take time, in their seconds."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from processes import RIG_CORE, drive, free_ports, rig, running, wait_for
from routers import Fleet, started
from workloads import TENANTS, Figures, mock_engines, seen_by

REPLAY_SPEED, STEPPED_SPEED = 20, 15
STEPPED_ENGINES = 12
# In simulated seconds.
FIRST_TOKEN_TARGET, TOKEN_GAP_TARGET, MAX_WAIT = 5, 0.03, 60


@dataclass(frozen=True)
class Traffic:
    trace: Path
    count: int
    rate: float
    skip: int = 0
    tenant: str | None = None


def _play(port: int, traffic: Traffic, speed: float) -> Figures:
    options = vars(traffic) | {"trace": str(traffic.trace)}
    targets = (FIRST_TOKEN_TARGET, TOKEN_GAP_TARGET)
    return drive("replay", port=port, speed=speed, targets=targets, **options)


def one_prompt_at_a_time(name: str, traffic: Traffic) -> Figures:
    """On 8 P that do not batch, and 4 D."""
    with (
        mock_engines(8, 4, speed=REPLAY_SPEED) as fleet,
        started(name, fleet, "cache_aware") as router,
    ):
        return _play(router.port, traffic, REPLAY_SPEED) | seen_by(fleet)


@contextlib.contextmanager
def _stepped_fleet(name: str, prefill: int, policy: str, flags: tuple[str, ...]) -> Iterator[int]:
    """Yields the router's port. Baton is told its targets, in compressed time."""
    times = {
        "telemetry.ttft_target": FIRST_TOKEN_TARGET,
        "telemetry.itl_target": TOKEN_GAP_TARGET,
        "queue.max_wait": MAX_WAIT,
    }
    told = (f"--set={key}={round(time * 1e6 / STEPPED_SPEED)}us" for key, time in times.items())
    flags = (*told, *flags) if name == "baton" else ()
    ports = free_ports(STEPPED_ENGINES)
    with running(rig("stepped", port=ports[0], count=len(ports), speed=STEPPED_SPEED), RIG_CORE):
        wait_for(ports[-1], "/health")
        with started(name, Fleet(ports[:prefill], ports[prefill:]), policy, flags) as router:
            yield router.port


def stepped(
    name: str, traffic: Traffic, prefill: int = 9, policy: str = "", flags: tuple[str, ...] = ()
) -> Figures:
    """On twelve engines that work in steps, of which `prefill` are P. `policy` is a peer's."""
    with _stepped_fleet(name, prefill, policy, flags) as port:
        return _play(port, traffic, STEPPED_SPEED)


def beside_a_flood(trace: Path, flags: tuple[str, ...] = TENANTS) -> Figures:
    """The figures of a tenant at rate 0.6, while another sends ten times as much."""
    small = Traffic(trace, count=600, rate=0.6, skip=6_000, tenant="small")
    flood = Traffic(trace, count=6_000, rate=6, tenant="flood")
    with _stepped_fleet("baton", 9, "", flags) as port, ThreadPoolExecutor() as pool:
        of_small, of_flood = pool.map(lambda it: _play(port, it, STEPPED_SPEED), [small, flood])
    return of_small | {"flood_in_target": of_flood["in_target"]}
