"""The exceptions. `src/failure.rs` raises them by name."""

from collections.abc import Callable
from typing import Any


class Error(Exception):
    """The base of all of Heirlock's exceptions."""


class UsageError(Error, ValueError):
    """An argument is wrong, or the guard is in no state for the call. Nothing has changed."""


class ConnectError(Error, ConnectionError):
    """No server let the session join."""


class SessionError(Error):
    """The session cannot be used any more. Connect again."""


class LostError(SessionError):
    """The session has failed, and its locks may be someone else's."""


class ClosedError(SessionError):
    """The session is closing or has closed."""


class ForkedError(SessionError):
    """The session belongs to the parent of this process."""


class TimedOutError(Error, TimeoutError):
    """The call's `timeout` has passed."""


class RefusedError(Error):
    """The answer is no. `reason` is a word such as "limit", "not-held" or "too-late"."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class WouldBlockError(RefusedError):
    """A `nowait` request would have had to wait."""


class DeadlockError(RefusedError):
    """Two upgrades would wait for each other. Unlock, and ask again."""


class FlushError(Error):
    """A hook keeps failing. The lock is still held, and the retries go on."""


class UnrecoveredError(Error):
    """The lock was granted, but storage may lack a failed writer's data.

    The exception holds the lock until you `take()` it, it is freed, or the client closes.
    """

    def __init__(self, message: str, granted: object = None) -> None:
        super().__init__(message)
        self._granted = granted

    def take(self) -> Any:
        """Gives the guard, or the guards of `lock_all`, once. Repair, `settle()` and unlock."""
        granted, self._granted = self._granted, None
        if granted is None:
            raise UsageError("the guard has been taken already, or its client has closed")
        return granted

    def __reduce__(self) -> tuple[Callable[..., Error], tuple[Any, ...]]:
        # A copy, such as one for another process, holds no lock.
        return type(self), self.args
