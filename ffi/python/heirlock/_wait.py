"""Waiting for an operation, in a thread or in a task. However that ends, the operation is over."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
import time
from typing import TypeVar

from . import _native
from ._bell import Bell
from ._errors import ForkedError, TimedOutError, UsageError
from ._values import Lock

T = TypeVar("T")


class Deadline:
    """Make it before the operation, so that a wrong timeout starts nothing."""

    __slots__ = ("_end", "_hint", "_timeout")

    def __init__(self, timeout: float | None, hint: str = "") -> None:
        if timeout is not None and not timeout >= 0:
            raise UsageError(f"a timeout is None or some seconds, not {timeout}")
        self._timeout, self._hint = timeout, hint
        self._end = math.inf if timeout is None else time.monotonic() + timeout

    def left(self) -> float:
        """The seconds to go. It raises if there are none."""
        left = self._end - time.monotonic()
        if left <= 0:
            raise TimedOutError(f"timed out after {self._timeout:g} s{self._hint}")
        return left


NEVER = Deadline(None)


def wait(deadline: Deadline, operation: _native.Operation[T]) -> T:
    try:
        bell = Bell.borrow()
        while not operation.poll(bell.native, 0):
            bell.sleep(deadline.left())
        bell.give_back()
        return operation.result()
    finally:
        operation.cancel()


def wait_on_lock(
    client: _native.Client,
    deadline: Deadline,
    operation: _native.Operation[T],
    name: Lock | None = None,
) -> T:
    """A quicker `wait` for what happens to one lock."""
    try:
        if client.wait_briefly(operation):
            return operation.result()
        # Operators look for the locks that are waited for, so only those pay for a name.
        if isinstance(name, str | bytes):
            with contextlib.suppress(UnicodeDecodeError):
                client.name_lock(name if isinstance(name, str) else name.decode())
        return wait(deadline, operation)
    finally:
        operation.cancel()


async def wait_async(deadline: Deadline, operation: _native.Operation[T]) -> T:
    try:
        await _Waiters.of(asyncio.get_running_loop()).wait(deadline, operation)
        return operation.result()
    finally:
        operation.cancel()


class _Waiters:
    """The waiting tasks of one loop. They share a bell, which it reads while there are any."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._bell = Bell.borrow()
        self._is_reading = False
        self._keys = itertools.count()
        self._wakes: dict[int, asyncio.Future[None]] = {}

    @staticmethod
    def of(loop: asyncio.AbstractEventLoop) -> _Waiters:
        return _waiters.get(loop) or _waiters.setdefault(loop, _Waiters(loop))

    async def wait(self, deadline: Deadline, operation: _native.Operation[T]) -> None:
        key = next(self._keys)
        try:
            while not operation.poll(self._bell.native, key):
                await self._sleep(key, deadline.left())
        finally:
            self._wakes.pop(key, None)
            if not self._wakes:
                self._retire()

    async def _sleep(self, key: int, seconds: float) -> None:
        if not self._is_reading:
            self._loop.add_reader(self._bell.socket.fileno(), self._ring)
            self._is_reading = True
        wake = self._wakes[key] = self._loop.create_future()
        timer = self._loop.call_later(seconds, self._wake, key) if seconds < math.inf else None
        try:
            await wake
        finally:
            if timer:
                timer.cancel()

    def _ring(self) -> None:
        try:
            keys = self._bell.take()
        except ForkedError:
            keys = list(self._wakes)
        for key in keys:
            self._wake(key)

    def _wake(self, key: int) -> None:
        wake = self._wakes.get(key)
        if wake and not wake.done():
            wake.set_result(None)

    def _retire(self) -> None:
        del _waiters[self._loop]
        if self._is_reading:
            self._loop.remove_reader(self._bell.socket.fileno())
        self._bell.give_back()


_waiters: dict[asyncio.AbstractEventLoop, _Waiters] = {}
