"""The calls that wait, for threads. `_asyncio` has the same for tasks."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from ._client import CLOSE_TIMEOUT, BaseClient, claim_items, lock_state, start_joining, wanted_items
from ._errors import ForkedError, RefusedError
from ._guard import BaseGuard, BaseInherited, Guards
from ._hooks import Hooks
from ._values import (
    Backup,
    Claim,
    Flush,
    Invalidation,
    Lock,
    LockState,
    Member,
    Mode,
    Notice,
    Options,
    Wanted,
)
from ._wait import NEVER, Deadline, wait, wait_on_lock

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Guard(BaseGuard):
    """A lock, held until the end of its `with`, `unlock()` or `release()`, or until it is freed."""

    __slots__ = ()

    def upgrade(self, mode: Mode, *, nowait: bool = False, timeout: float | None = None) -> None:
        """Moves to a stronger mode without letting go. The token may rise.

        After `UnrecoveredError` the guard is upgraded, and after any other exception unchanged.
        """
        self._upgraded(wait(Deadline(timeout), self._native.upgrade(mode, nowait)))

    def downgrade_confirmed(self, mode: Mode, *, timeout: float | None = None) -> None:
        """Downgrades, and waits for the hooks and the server. A timeout does not stop it."""
        wait_on_lock(
            self._client._native, Deadline(timeout), self._native.downgrade_confirmed(mode)
        )

    def release(self, *, timeout: float | None = None) -> None:
        """Unlocks, and waits until the server has the lock back. A timeout does not stop it."""
        wait_on_lock(self._client._native, Deadline(timeout), self._native.release())

    def wait_recalled(self, *, timeout: float | None = None) -> None:
        """Waits until `is_recalled()`."""
        wait(Deadline(timeout), self._native.recalled())


class Inherited(BaseInherited):
    """A failed session's hold. Flush that session's data under it, then `release_settled()`."""

    __slots__ = ()

    def release_settled(self, *, timeout: float | None = None) -> None:
        """Vouches that storage has the data, and releases. A timeout does not stop it."""
        wait_on_lock(self._client._native, Deadline(timeout), self._native.release_settled())


class Client(BaseClient):
    """One session, for any number of threads. Close it, or it fails when its lease ends.

    A wait that ends with `TimedOutError`, `KeyboardInterrupt` or the like withdraws its request.
    """

    def __init__(
        self,
        servers: str,
        *,
        on_flush: Callable[[Flush], object] | None = None,
        on_invalidate: Callable[[Invalidation], object] | None = None,
        **options: Unpack[Options],
    ) -> None:
        """Joins. `servers` is a URL such as "tcp://host:7420", or several with commas between.

        The hooks run on a thread of their own, one call at a time.
        """
        hooks = Hooks(on_flush, on_invalidate)
        join, chores = start_joining(servers, hooks, options)
        self._joined(wait(NEVER, join))
        if hooks:
            name = "heirlock-hooks"
            threading.Thread(target=hooks.serve, args=[chores], name=name, daemon=True).start()

    def lock(
        self,
        lock: Lock,
        mode: Mode = Mode.EX,
        *,
        range: range | None = None,
        exact: bool = False,
        nowait: bool = False,
        timeout: float | None = None,
    ) -> Guard:
        """Takes a lock, or a range of its bytes. Locks are not reentrant.

        With `exact`, the session asks the server for no more than the range.
        """
        deadline, wanted = Deadline(timeout), (lock, mode, range)
        answer = wait_on_lock(
            self._native, deadline, self._native.lock(wanted, exact, nowait), lock
        )
        return self._guard(Guard, lock, answer)

    def lock_all(
        self,
        locks: Iterable[Wanted],
        *,
        exact: bool = False,
        nowait: bool = False,
        timeout: float | None = None,
    ) -> Guards[Guard]:
        """Takes all or none, and no two such calls can deadlock.

        An item is a lock, which is taken in EX, `(lock, mode)` or `(lock, mode, range)`.
        """
        wanted = wanted_items(locks)
        answer = wait(Deadline(timeout), self._native.lock_all(wanted, exact, nowait))
        return self._guards(Guard, wanted, answer)

    def clean(self, lock: Lock, *, timeout: float | None = None) -> None:
        """Flushes an idle lock and lowers it to PR, so that a failure does not mark it."""
        wait(Deadline(timeout), self._native.clean(lock))

    def inspect(self, lock: Lock, *, timeout: float | None = None) -> LockState:
        """Says who holds and who awaits a lock. It recalls nobody."""
        return lock_state(wait(Deadline(timeout), self._native.inspect(lock)))

    def members(self, *, timeout: float | None = None) -> list[Member]:
        """Lists the live sessions, this one among them."""
        return [Member(*it) for it in wait(Deadline(timeout), self._native.members())]

    def next_notice(self, *, timeout: float | None = None) -> Notice:
        """Waits for a notice. After the session's last, a `SessionError` says how it ended."""
        return Notice(*wait(Deadline(timeout), self._native.next_notice()))

    def set_backup(
        self, backup: Backup, *, naming: int | None = None, timeout: float | None = None
    ) -> None:
        """Changes this session's backup, durably. A timeout does not stop it."""
        wait(Deadline(timeout), self._set_backup(backup, naming))

    def claim(
        self, session: int, lock: Lock, *, range: range | None = None, timeout: float | None = None
    ) -> Inherited:
        """As the backup of a failed session, takes over its hold, ahead of every waiter."""
        (outcome,) = self.claim_all(
            session, [lock if range is None else (lock, range)], timeout=timeout
        )
        if isinstance(outcome, RefusedError):
            raise outcome
        return outcome

    def claim_all(
        self, session: int, locks: Iterable[Claim], *, timeout: float | None = None
    ) -> list[Inherited | RefusedError]:
        """Claims each lock or `(lock, range)`, and gives the outcomes in the same order."""
        outcomes = wait(Deadline(timeout), self._native.claim_all(session, claim_items(locks)))
        return [it if isinstance(it, RefusedError) else Inherited(self, it) for it in outcomes]

    def done(self, session: int, *, timeout: float | None = None) -> None:
        """Vouches that each lock with that session's data is claimed. The rest lose their marks.

        A claim that timed out, was interrupted, or was refused with "limit" or "overlap" is
        undecided: make up for it first, or `give_up()`.
        """
        wait(Deadline(timeout), self._native.done(session))

    def give_up(self, session: int, *, timeout: float | None = None) -> None:
        """Ends that session's recovery, and leaves the unclaimed locks marked."""
        wait(Deadline(timeout), self._native.give_up(session))

    def close(self, *, timeout: float | None = CLOSE_TIMEOUT) -> None:
        """Waits for the guards, flushes, releases and leaves. A timeout does not stop it."""
        wait(*self._close(timeout))

    def abandon(self, *, timeout: float | None = CLOSE_TIMEOUT) -> None:
        """Fails the session now, so that its backup need not wait. Stop writing first."""
        wait(*self._abandon(timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._is_ending:
            with contextlib.suppress(ForkedError):
                self.close()
