"""tooz's lock."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from tooz import locking, utils

from .._errors import TimedOutError, WouldBlockError
from .._values import Mode
from .._wait import NEVER, Deadline
from .session import Session, Sessions

# An enum is slow to give its members.
SHARED, EXCLUSIVE = Mode.PR, Mode.EX


class Lock(locking.Lock):
    """It has no `break_`, since nothing would stop the holder."""

    def __init__(self, name: bytes, sessions: Callable[[], Sessions]) -> None:
        super().__init__(name)
        self._lock = utils.to_binary(name, "utf-8")
        self._sessions = sessions
        # The thread and session of each `acquire` that is yet to be released. Threads may share
        # this object, and one whose session is lost must not release what another has won since.
        self._turns: list[tuple[int, Session]] = []

    def acquire(
        self, blocking: bool | float = True, shared: bool = False, timeout: float | None = None
    ) -> bool:
        if not isinstance(blocking, bool):
            blocking, timeout = True, float(blocking)
        end = None if timeout is None else time.monotonic() + timeout
        mode = SHARED if shared else EXCLUSIVE

        def acquire(session: Session) -> bool:
            if blocking and end is None:
                nowait, deadline = False, NEVER
            elif blocking and end is not None and (left := end - time.monotonic()) > 0:
                nowait, deadline = False, Deadline(left)
            else:
                # With no time to wait, it is still worth the round trip that gets a free lock.
                nowait, deadline = True, Deadline(session.timeout)
            try:
                session.acquire(self, self._lock, mode, nowait, deadline)
            except (WouldBlockError, TimedOutError):
                return False
            self._turns.append((threading.get_ident(), session))
            return True

        return self._sessions().call(acquire)

    def release(self) -> bool:
        while turn := self._turn():
            try:
                self._turns.remove(turn)
            except ValueError:
                # Another thread has released it just now.
                continue
            return turn[1] is self._sessions().current and turn[1].release(self)
        return False

    def is_still_owner(self) -> bool:
        turn, session = self._turn(), self._sessions().current
        return turn is not None and turn[1] is session and turn[1].client.is_valid()

    def _turn(self) -> tuple[int, Session] | None:
        """This thread's latest. One that has none acts for the thread that came last."""
        turns, thread = self._turns[::-1], threading.get_ident()
        for turn in turns:
            if turn[0] == thread:
                return turn
        return turns[0] if turns else None
