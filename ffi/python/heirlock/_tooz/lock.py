"""tooz's lock."""

from __future__ import annotations

import time
from collections.abc import Callable

from tooz import locking, utils

from .._errors import TimedOutError, WouldBlockError
from .._values import Mode
from .session import Session, Sessions


class Lock(locking.Lock):
    """It has no `break_`, since nothing would stop the holder."""

    def __init__(self, name: bytes, sessions: Callable[[], Sessions]) -> None:
        super().__init__(name)
        self._lock = utils.to_binary(name, "utf-8")
        self._sessions = sessions

    def acquire(
        self, blocking: bool | float = True, shared: bool = False, timeout: float | None = None
    ) -> bool:
        if not isinstance(blocking, bool):
            blocking, timeout = True, float(blocking)
        end = None if timeout is None else time.monotonic() + timeout
        mode = Mode.PR if shared else Mode.EX

        def acquire(session: Session) -> bool:
            left = None if end is None else max(end - time.monotonic(), 0)
            try:
                # With no time to wait, it is still worth the round trip that gets a free lock.
                if not blocking or left == 0:
                    session.acquire(self, self._lock, mode, nowait=True, timeout=session.timeout)
                else:
                    session.acquire(self, self._lock, mode, nowait=False, timeout=left)
            except (WouldBlockError, TimedOutError):
                return False
            return True

        return self._sessions().call(acquire)

    def release(self) -> bool:
        session = self._sessions().current
        return session is not None and session.release(self)

    def is_still_owner(self) -> bool:
        session = self._sessions().current
        return session is not None and session.has(self) and session.client.is_valid()
