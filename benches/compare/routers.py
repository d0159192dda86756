"""How each router is installed and started.

The peers listen on every interface unless told otherwise, so start them only from here. Never give
sglang-router --dp-aware or --enable-igw: with those it calls addresses other than its workers'.
"""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from processes import ROUTER_CORE, WORK, call, free_ports, rig, running, url, wait_for

ROOT = Path(__file__).resolve().parents[2]
BATON = Path(os.environ.get("BATON", ROOT / "target/release/baton")).resolve()
PEERS = {"smg": "1.13.0", "vllm-router": "0.1.17", "sglang-router": "0.3.2"}
ROUTERS = ["baton", "floor", *PEERS]
# By default, cache_aware lets a worker run 64 requests ahead, which is a minute of prefill.
_POLICIES = ["cache_aware", "cache_aware --balance-abs-threshold 2", "round_robin"]
# smg refuses power_of_two when its workers come through its API.
PEER_POLICIES = {it: [*_POLICIES, "least_load" if it == "smg" else "power_of_two"] for it in PEERS}
BOOTSTRAP_PORT = 8998


@dataclass(frozen=True)
class Fleet:
    """Without any P, the others are hybrids, which only Baton is run on."""

    prefill: range
    decode: range


@dataclass(frozen=True)
class Router:
    pid: int
    port: int
    admin_port: int


def install(names: list[str]) -> None:
    build = ["cargo", "build", "--quiet", "--release", "--locked", "--manifest-path"]
    rig_manifest = Path(__file__).parent / "rig/Cargo.toml"
    rig_options = ["--examples", "--target-dir", str(WORK / "target")]
    subprocess.run([*build, str(rig_manifest), *rig_options], check=True)
    if "baton" in names and "BATON" not in os.environ:
        subprocess.run([*build, str(ROOT / "Cargo.toml")], check=True)
    for name in PEERS.keys() & names:
        home = WORK / "peers" / name
        if not (home / "bin" / name).exists():
            subprocess.run([sys.executable, "-m", "venv", home], check=True)
            subprocess.run(
                [home / "bin/pip", "install", "-q", f"{name}=={PEERS[name]}"], check=True
            )


def _each(flag: str, ports: range, *more: object) -> list[object]:
    return [word for port in ports for word in (flag, url(port), *more)]


def command(name: str, fleet: Fleet, ports: range, peer_policy: str) -> list[object]:
    """Baton runs on its default settings."""
    port, admin = ports
    workers = _each("--prefill", fleet.prefill) + _each("--decode", fleet.decode)
    if not fleet.prefill:
        workers = _each("--hybrid", fleet.decode)
    if name == "floor":
        return rig("floor", port=port, prefill_port=fleet.prefill[0], decode_port=fleet.decode[0])
    if name == "baton":
        listen = ["--listen", f"127.0.0.1:{port}", "--admin-listen", f"127.0.0.1:{admin}"]
        return [BATON, "serve", *listen, "--log-level", "warn", "--protocol", "vllm-nixl", *workers]

    is_vllm = name == "vllm-router"
    common: list[object] = [WORK / "peers" / name / "bin" / name, *([] if is_vllm else ["launch"])]
    common += ["--host", "127.0.0.1", "--port", port]
    common += ["--prometheus-host", "127.0.0.1", "--prometheus-port", admin]
    common += ["--worker-startup-check-interval", 1]
    common += ["--log-level", "warning" if is_vllm else "warn", "--policy", *peer_policy.split()]
    if is_vllm:
        return [*common, "--vllm-pd-disaggregation", *workers]
    if name == "smg":
        return [*common, "--disable-tokenizer-autoload", "--pd-disaggregation"]
    prefill = _each("--prefill", fleet.prefill, BOOTSTRAP_PORT)
    return [*common, "--pd-disaggregation", *prefill, *_each("--decode", fleet.decode)]


@contextlib.contextmanager
def started(
    name: str, fleet: Fleet, peer_policy: str, flags: tuple[str, ...] = ()
) -> Iterator[Router]:
    port, admin = ports = free_ports(2)
    with running([*command(name, fleet, ports, peer_policy), *flags], ROUTER_CORE) as pid:
        if name == "smg":
            # Only its API can say that a worker uses NIXL.
            wait_for(port, "/liveness")
            for kind, workers in [("prefill", fleet.prefill), ("decode", fleet.decode)]:
                for worker in workers:
                    body = {
                        "url": url(worker),
                        "worker_type": kind,
                        "kv_connector": "NixlConnector",
                    }
                    call(port, "/workers", body)
        wait_for(port, "/readiness" if name in PEERS else "/health")
        time.sleep(1)
        yield Router(pid, port, admin)
