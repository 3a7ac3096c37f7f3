"""The sockets by which the library's threads wake Python's."""

from __future__ import annotations

import os
import socket
import time

from . import _native

IDLE_MAX = 16
# A socket takes no timeout of more than a few weeks.
SLEEP_MAX = 86400.0

_idle: list[Bell] = []
os.register_at_fork(after_in_child=_idle.clear)


class Bell:
    """It has one user at a time, who gives it back only if no exception has cut into its use."""

    def __init__(self) -> None:
        self.native, descriptor = _native.Bell.open()
        # Looked up now, so that it is eventlet's class if that has patched the module.
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM, 0, descriptor)
        self._process = os.getpid()

    @staticmethod
    def borrow() -> Bell:
        try:
            return _idle.pop()
        except IndexError:
            pass
        return Bell()

    def give_back(self) -> None:
        if len(_idle) < IDLE_MAX and self._process == os.getpid():
            _idle.append(self)

    def sleep(self, seconds: float) -> None:
        """Returns when it rings, or some time has passed."""
        seconds = min(seconds, SLEEP_MAX)
        end = time.monotonic() + seconds
        self.socket.settimeout(seconds)
        try:
            self.socket.recv(1, socket.MSG_PEEK)
        except TimeoutError:
            # An early one is from a signal's handler.
            if time.monotonic() < end - 0.01:
                raise
        else:
            self.take()

    def take(self) -> list[int]:
        """The keys that it is ringing for."""
        # A green thread or a loop that a fork has copied must leave the parent its datagram.
        if self._process == os.getpid():
            self.socket.recv(1)
        return self.native.take()

    def __del__(self) -> None:
        if hasattr(self, "socket"):
            self.socket.close()
