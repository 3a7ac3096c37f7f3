"""The calls that wait, for tasks. `_blocking` has the same for threads."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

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
from ._wait import NEVER, Deadline, wait_async

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

T = TypeVar("T", bound=contextlib.AbstractAsyncContextManager[Any])


class Opening(Coroutine[Any, Any, T], Generic[T]):
    """A coroutine that can also stand in `async with`, in place of what it gives."""

    __slots__ = ("_coroutine", "_opened")

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, None, T]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> T:
        self._opened = await self._coroutine
        return self._opened

    async def __aexit__(self, *error: Any) -> None:
        await self._opened.__aexit__(*error)


class AsyncGuard(BaseGuard):
    """A lock, held until the end of its `with`, `unlock()` or `release()`, or until it is freed."""

    __slots__ = ()

    async def upgrade(
        self, mode: Mode, *, nowait: bool = False, timeout: float | None = None
    ) -> None:
        """Moves to a stronger mode without letting go. The token may rise.

        After `UnrecoveredError` the guard is upgraded, and after any other exception unchanged.
        """
        self._upgraded(await wait_async(Deadline(timeout), self._native.upgrade(mode, nowait)))

    async def downgrade_confirmed(self, mode: Mode, *, timeout: float | None = None) -> None:
        """Downgrades, and waits for the hooks and the server. A timeout does not stop it."""
        await wait_async(Deadline(timeout), self._native.downgrade_confirmed(mode))

    async def release(self, *, timeout: float | None = None) -> None:
        """Unlocks, and waits until the server has the lock back. A timeout does not stop it."""
        await wait_async(Deadline(timeout), self._native.release())

    async def wait_recalled(self, *, timeout: float | None = None) -> None:
        """Waits until `is_recalled()`."""
        await wait_async(Deadline(timeout), self._native.recalled())

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.unlock()


class AsyncInherited(BaseInherited):
    """A failed session's hold. Flush that session's data under it, then `release_settled()`."""

    __slots__ = ()

    async def release_settled(self, *, timeout: float | None = None) -> None:
        """Vouches that storage has the data, and releases. A timeout does not stop it."""
        await wait_async(Deadline(timeout), self._native.release_settled())

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.unlock()


class AsyncClient(BaseClient):
    """One session, for any number of tasks. Close it, or it fails when its lease ends.

    A wait that is cancelled or times out withdraws its request.
    """

    _hooks: asyncio.Task[None] | None = None

    def __init__(self) -> None:
        raise TypeError("use `await AsyncClient.connect(...)`, or the same in `async with`")

    @classmethod
    def connect(
        cls,
        servers: str,
        *,
        on_flush: Callable[[Flush], Awaitable[object] | None] | None = None,
        on_invalidate: Callable[[Invalidation], Awaitable[object] | None] | None = None,
        **options: Unpack[Options],
    ) -> Opening[Self]:
        """Joins. `servers` is a URL such as "tcp://host:7420", or several with commas between.

        The hooks run in tasks of this loop, one call at a time.
        """

        async def join() -> Self:
            hooks = Hooks(on_flush, on_invalidate)
            join, chores = start_joining(servers, hooks, options)
            client = cls.__new__(cls)
            client._joined(await wait_async(NEVER, join))
            if hooks:
                client._hooks = asyncio.create_task(
                    hooks.serve_async(chores), name="heirlock-hooks"
                )
            return client

        return Opening(join())

    def lock(
        self,
        lock: Lock,
        mode: Mode = Mode.EX,
        *,
        range: range | None = None,
        exact: bool = False,
        nowait: bool = False,
        timeout: float | None = None,
    ) -> Opening[AsyncGuard]:
        """Takes a lock, or a range of its bytes. Locks are not reentrant.

        With `exact`, the session asks the server for no more than the range.
        """

        async def take() -> AsyncGuard:
            deadline, wanted = Deadline(timeout), (lock, mode, range)
            answer = await wait_async(deadline, self._native.lock(wanted, exact, nowait))
            return self._guard(AsyncGuard, lock, answer)

        return Opening(take())

    def lock_all(
        self,
        locks: Iterable[Wanted],
        *,
        exact: bool = False,
        nowait: bool = False,
        timeout: float | None = None,
    ) -> Opening[Guards[AsyncGuard]]:
        """Takes all or none, and no two such calls can deadlock.

        An item is a lock, which is taken in EX, `(lock, mode)` or `(lock, mode, range)`.
        """
        wanted = wanted_items(locks)

        async def take() -> Guards[AsyncGuard]:
            answer = await wait_async(
                Deadline(timeout), self._native.lock_all(wanted, exact, nowait)
            )
            return self._guards(AsyncGuard, wanted, answer)

        return Opening(take())

    async def clean(self, lock: Lock, *, timeout: float | None = None) -> None:
        """Flushes an idle lock and lowers it to PR, so that a failure does not mark it."""
        await wait_async(Deadline(timeout), self._native.clean(lock))

    async def inspect(self, lock: Lock, *, timeout: float | None = None) -> LockState:
        """Says who holds and who awaits a lock. It recalls nobody."""
        return lock_state(await wait_async(Deadline(timeout), self._native.inspect(lock)))

    async def members(self, *, timeout: float | None = None) -> list[Member]:
        """Lists the live sessions, this one among them."""
        return [Member(*it) for it in await wait_async(Deadline(timeout), self._native.members())]

    async def next_notice(self, *, timeout: float | None = None) -> Notice:
        """Waits for a notice. After the session's last, a `SessionError` says how it ended."""
        return Notice(*await wait_async(Deadline(timeout), self._native.next_notice()))

    async def set_backup(
        self, backup: Backup, *, naming: int | None = None, timeout: float | None = None
    ) -> None:
        """Changes this session's backup, durably. A timeout does not stop it."""
        await wait_async(Deadline(timeout), self._set_backup(backup, naming))

    async def claim(
        self, session: int, lock: Lock, *, range: range | None = None, timeout: float | None = None
    ) -> AsyncInherited:
        """As the backup of a failed session, takes over its hold, ahead of every waiter."""
        (outcome,) = await self.claim_all(
            session, [lock if range is None else (lock, range)], timeout=timeout
        )
        if isinstance(outcome, RefusedError):
            raise outcome
        return outcome

    async def claim_all(
        self, session: int, locks: Iterable[Claim], *, timeout: float | None = None
    ) -> list[AsyncInherited | RefusedError]:
        """Claims each lock or `(lock, range)`, and gives the outcomes in the same order."""
        outcomes = await wait_async(
            Deadline(timeout), self._native.claim_all(session, claim_items(locks))
        )
        return [it if isinstance(it, RefusedError) else AsyncInherited(self, it) for it in outcomes]

    async def done(self, session: int, *, timeout: float | None = None) -> None:
        """Vouches that each lock with that session's data is claimed. The rest lose their marks.

        A claim that timed out, was interrupted, or was refused with "limit" or "overlap" is
        undecided: make up for it first, or `give_up()`.
        """
        await wait_async(Deadline(timeout), self._native.done(session))

    async def give_up(self, session: int, *, timeout: float | None = None) -> None:
        """Ends that session's recovery, and leaves the unclaimed locks marked."""
        await wait_async(Deadline(timeout), self._native.give_up(session))

    async def close(self, *, timeout: float | None = CLOSE_TIMEOUT) -> None:
        """Waits for the guards, flushes, releases and leaves. A timeout does not stop it."""
        await wait_async(*self._close(timeout))

    async def abandon(self, *, timeout: float | None = CLOSE_TIMEOUT) -> None:
        """Fails the session now, so that its backup need not wait. Stop writing first."""
        await wait_async(*self._abandon(timeout))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if not self._is_ending:
            with contextlib.suppress(ForkedError):
                await self.close()
