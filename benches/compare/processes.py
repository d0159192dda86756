"""Starts, measures and ends the processes of a run. Everything listens on loopback."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path

WORK = Path(os.environ.get("COMPARE_DIR", Path(tempfile.gettempdir()) / "baton-compare"))
RIG = WORK / "target/release/examples/rig"
ROUTER_CORE, RIG_CORE = 0, 1

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def url(port: int) -> str:
    return f"http://127.0.0.1:{port}"


def free_ports(count: int) -> range:
    """Consecutive free ports, below the range that outgoing connections use."""
    for first in range(random.randrange(20_000, 26_000), 32_000 - count, count):
        with contextlib.ExitStack() as held, contextlib.suppress(OSError):
            for port in range(first, first + count):
                held.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return range(first, first + count)
    raise SystemExit(f"there are no {count} consecutive free ports")


def call(port: int, path: str, body: object = None) -> tuple[int, bytes]:
    """The status and body of a GET, or of a POST if there is a body. Status 0 is no answer."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url(port) + path, data, {"content-type": "application/json"})
    try:
        with _DIRECT.open(request, timeout=5) as reply:
            return reply.status, reply.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()
    except OSError:
        return 0, b""


def wait_for(port: int, path: str) -> None:
    deadline = time.monotonic() + 30
    while call(port, path)[0] != 200:
        if time.monotonic() > deadline:
            raise SystemExit(f"no 200 from {url(port)}{path}: see the logs in {WORK}")
        time.sleep(0.05)


def _pinned(command: Sequence[object], core: int) -> list[str]:
    return ["taskset", "-c", str(core), *map(str, command)]


@contextlib.contextmanager
def running(command: Sequence[object], core: int) -> Iterator[int]:
    """Runs a server on one core, and yields its process id."""
    with open(WORK / f"{Path(str(command[0])).name}.log", "w") as log:
        child = subprocess.Popen(
            _pinned(command, core),
            stdout=log,
            stderr=log,
            start_new_session=True,
            env={**os.environ, "HF_HUB_OFFLINE": "1"},
        )
    try:
        yield child.pid
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def rig(part: str, **options: object) -> list[object]:
    return [RIG, part, json.dumps(options)]


def drive(part: str, **options: object) -> dict[str, float]:
    """Runs the rig's load or replay to its end, and returns what it measured."""
    command = _pinned(rig(part, **options), RIG_CORE)
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=600)
    return {name: value or 0.0 for name, value in json.loads(done.stdout).items()}


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def peak_mib(pid: int) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024
