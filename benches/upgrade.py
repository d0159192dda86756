"""Upgrades a router again and again under load, and counts the requests that fail.

python3 benches/upgrade.py target/debug/baton
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path


@dataclass(frozen=True)
class Client:
    """It sends one request after another, and never retries."""

    count: int
    tokens: int = 2
    keeps_alive: bool = True
    pause: float = 0.0


CLIENTS = {
    "kept alive": Client(16),
    "a new connection each": Client(16, keeps_alive=False),
    "idle for 3 s between": Client(16, pause=3.0),
    "long streams": Client(16, tokens=200),
}


def send(port: int, client: Client, stop: threading.Event) -> Counter[str]:
    outcomes: Counter[str] = Counter()
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    messages = [{"role": "user", "content": "hello"}]
    body = json.dumps({"messages": messages, "max_tokens": client.tokens, "stream": True}).encode()
    while not stop.wait(client.pause):
        try:
            connection.request("POST", "/v1/chat/completions", body)
            reply = connection.getresponse()
            is_whole = b'"finish_reason":"length"' in reply.read()
            outcome = "served" if is_whole else f"status {reply.status}"
        except (OSError, HTTPException) as error:
            outcome = type(error).__name__
        outcomes[outcome] += 1
        if outcome != "served" or not client.keeps_alive:
            connection.close()
    connection.close()
    return outcomes


def start(command: list[str], stack: ExitStack) -> tuple[subprocess.Popen[bytes], list[int]]:
    """Returns once it has printed its ports."""
    log = stack.enter_context(tempfile.NamedTemporaryFile())
    process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
    stack.callback(process.kill)
    deadline = time.monotonic() + 30
    while process.poll() is None and time.monotonic() < deadline:
        for line in Path(log.name).read_text().splitlines():
            if "listening" in line or command[1] == "sim":
                if ports := re.findall(r"http://127\.0\.0\.1:(\d+)", line):
                    return process, [int(port) for port in ports]
        time.sleep(0.01)
    sys.exit(f"{command} did not start: {Path(log.name).read_text()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--upgrades", type=int, default=20)
    args = parser.parse_args()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        serve = [args.binary, "serve", f"--state-file={folder}/state.json"]
        for role in ["prefill", "decode"]:
            _, ports = start([args.binary, "sim", f"--role={role}", "--listen=127.0.0.1:0"], stack)
            serve.append(f"--{role}=127.0.0.1:{ports[0]}")
        router, (port, admin) = start([*serve, "--listen=0", "--admin-listen=0"], stack)
        time.sleep(2)  # For the first probes.

        stop, old_routers = threading.Event(), []
        pool = stack.enter_context(ThreadPoolExecutor(sum(it.count for it in CLIENTS.values())))
        stack.callback(stop.set)
        running = {
            name: [pool.submit(send, port, client, stop) for _ in range(client.count)]
            for name, client in CLIENTS.items()
        }
        for _ in range(args.upgrades):
            time.sleep(2)
            router.terminate()
            old_routers.append(router)
            router, _ = start([*serve, f"--listen={port}", f"--admin-listen={admin}"], stack)
        statuses = Counter(old.wait(60) for old in old_routers)
        stop.set()

        total: Counter[str] = Counter()
        for name, clients in running.items():
            outcomes = sum((client.result() for client in clients), Counter[str]())
            print(f"{name}: {dict(outcomes)}")
            total += outcomes
    failed = total.total() - total["served"]
    print(f"{failed} of {total.total()} failed; old routers by exit status: {dict(statuses)}")
    sys.exit(failed > 0)


if __name__ == "__main__":
    main()
