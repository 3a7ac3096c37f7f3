"""Measures tooz's drivers through the same calls, each with its defaults and a server on loopback.

A lock is `get_lock`, `acquire` and `release` of a fresh name. A hand-off lasts from the start of
the holder's `release` to the return of `acquire` in another process. The drivers take turns in
each round, and each figure is the median of its rounds. As in docs/performance.md, the servers run
on one core and the clients on another, and no state is on a disk.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from multiprocessing.connection import Connection

from tooz import ToozError, coordination

TARGET = 3.0
START_SECONDS_MAX = 30
# The holder keeps the lock this long. A driver that polls is met at any point of its period.
HOLD_SECONDS = (0.05, 0.15)


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [it.getsockname()[1] for it in sockets]


@contextlib.contextmanager
def servers(heirlock: str) -> Iterator[dict[str, str]]:
    """Gives each driver's URL."""
    ours, redis, etcd, peer = (f"127.0.0.1:{port}" for port in free_ports(4))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as state, contextlib.ExitStack() as stack:
        commands = [
            [heirlock, "serve", f"--listen={ours}", f"--state-dir={state}/heirlock"],
            ["redis-server", "--bind", "127.0.0.1", "--port", redis.split(":")[1], "--dir", state],
            [
                "etcd",
                f"--data-dir={state}/etcd",
                f"--listen-client-urls=http://{etcd}",
                f"--advertise-client-urls=http://{etcd}",
                f"--listen-peer-urls=http://{peer}",
                f"--initial-advertise-peer-urls=http://{peer}",
                f"--initial-cluster=default=http://{peer}",
            ],
        ]
        for command in commands:
            server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            stack.enter_context(server)
            stack.callback(server.terminate)
        yield {
            "heirlock": f"heirlock://{ours}",
            "redis": f"redis://{redis}",
            "etcd3+http": f"etcd3+http://{etcd}",
        }


def fresh() -> bytes:
    return f"cinder-{uuid.uuid4()}".encode()


@contextlib.contextmanager
def started(url: str) -> Iterator[coordination.CoordinationDriver]:
    end = time.monotonic() + START_SECONDS_MAX
    while True:
        coordinator = coordination.get_coordinator(url, fresh())
        try:
            coordinator.start(start_heart=True)
            break
        except ToozError:
            if time.monotonic() > end:
                raise
            time.sleep(0.1)
    try:
        yield coordinator
    finally:
        coordinator.stop()


def locks_a_second(coordinator: coordination.CoordinationDriver, seconds: float) -> float:
    prefix, count, start = fresh(), 0, time.monotonic()
    while (elapsed := time.monotonic() - start) < seconds:
        lock = coordinator.get_lock(b"%s-%d" % (prefix, count))
        if not (lock.acquire() and lock.release()):
            raise RuntimeError("a free lock was refused")
        count += 1
    return count / elapsed


def wait_for_locks(url: str, holder: "Connection[float | None, bytes | None]") -> None:
    with started(url) as coordinator:
        holder.send(None)
        while name := holder.recv():
            lock = coordinator.get_lock(name)
            holder.send(None)
            is_acquired, now = lock.acquire(), time.monotonic()
            if not (is_acquired and lock.release()):
                raise RuntimeError("the waiter was refused")
            holder.send(now)


@contextlib.contextmanager
def waiter_process(url: str) -> Iterator["Connection[bytes | None, float]"]:
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    process = context.Process(target=wait_for_locks, args=(url, far), daemon=True)
    process.start()
    far.close()
    near.recv()
    yield near
    near.send(None)
    process.join()


def hand_off_seconds(
    coordinator: coordination.CoordinationDriver, waiter: "Connection[bytes | None, float]"
) -> float:
    name = fresh()
    lock = coordinator.get_lock(name)
    if not lock.acquire():
        raise RuntimeError("a free lock was refused")
    waiter.send(name)
    waiter.recv()
    time.sleep(random.uniform(*HOLD_SECONDS))
    # Processes share the monotonic clock.
    start = time.monotonic()
    lock.release()
    if (seconds := waiter.recv() - start) <= 0:
        raise RuntimeError(f"the waiter had the lock before its release: {coordinator}")
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heirlock", required=True, help="the server's binary")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=2, help="of locking, in each round")
    parser.add_argument("--hand-offs", type=int, default=15, help="in each round")
    parser.add_argument("--no-pin", action="store_true", help="let every process use every core")
    arguments = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2 and not arguments.no_pin:
        parser.error("there is only one core; add --no-pin")
    # The etcd driver would send its requests to a proxy that the environment names.
    os.environ["no_proxy"] = "127.0.0.1"

    with contextlib.ExitStack() as stack:
        os.sched_setaffinity(0, cores if arguments.no_pin else cores[:1])
        urls = stack.enter_context(servers(arguments.heirlock))
        os.sched_setaffinity(0, cores if arguments.no_pin else cores[1:2])
        coordinators = {name: stack.enter_context(started(url)) for name, url in urls.items()}
        waiters = {name: stack.enter_context(waiter_process(url)) for name, url in urls.items()}
        rates: dict[str, list[float]] = {name: [] for name in urls}
        times: dict[str, list[float]] = {name: [] for name in urls}
        for coordinator in coordinators.values():
            locks_a_second(coordinator, arguments.seconds / 4)
        for _ in range(arguments.rounds):
            for name in random.sample(list(urls), len(urls)):
                pair, count = (coordinators[name], waiters[name]), arguments.hand_offs
                rates[name].append(locks_a_second(coordinators[name], arguments.seconds))
                times[name].append(statistics.median(hand_off_seconds(*pair) for _ in range(count)))

    def cell(rounds: list[float], digits: int) -> str:
        median, low, high = (f"{f(rounds):,.{digits}f}" for f in (statistics.median, min, max))
        return f"{median} ({low} to {high})"

    print("| driver | locks a second | hand-off, ms |\n|---|---|---|")
    for name in urls:
        print(f"| {name} | {cell(rates[name], 0)} | {cell([it * 1e3 for it in times[name]], 3)} |")
    rate, hand_off = (
        statistics.median(rates.pop("heirlock")),
        statistics.median(times.pop("heirlock")),
    )
    ratios = {
        "locks a second": rate / max(map(statistics.median, rates.values())),
        "hand-off": min(map(statistics.median, times.values())) / hand_off,
    }
    for figure, ratio in ratios.items():
        verdict = "met" if ratio >= TARGET else "MISSED"
        print(f"{figure}: {ratio:.2f} times the better of the others; target {TARGET:g}, {verdict}")
    return 0 if min(ratios.values()) >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
