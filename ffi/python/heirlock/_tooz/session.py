"""A coordinator's session, which is replaced when it is lost."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable
from typing import TypeVar

from tooz import ToozError, coordination

from .. import _native
from .._blocking import Client
from .._errors import ClosedError, ConnectError, Error, LostError, SessionError, TimedOutError
from .._log import LOG
from .._values import Mode
from .._wait import Deadline, wait_on_lock
from .board import Board
from .settings import Settings

T = TypeVar("T")

ENDED = (SessionError, ConnectError)


class Session:
    """It keeps the guards, so that they outlive tooz's lock objects and go when it does."""

    def __init__(self, settings: Settings) -> None:
        self.client = Client(settings.servers, **settings.options)
        # The classes around this would add much to the time of an uncontended lock.
        self._native = self.client._native
        self.board = Board(self.client)
        self.timeout = settings.timeout
        self._mutex = threading.Lock()
        # A shared guard is listed once for each time that its owner has acquired it.
        self._held: dict[Hashable, list[_native.Guard]] = {}
        self._is_closing = False

    def acquire(
        self, owner: Hashable, lock: bytes, mode: Mode, nowait: bool, deadline: Deadline
    ) -> None:
        if owner in self._held and mode is Mode.PR:
            with self._mutex:
                guards = self._held.get(owner)
                # A second request would queue behind a writer that waits for the first.
                if guards and guards[-1].mode == mode and self._native.is_valid():
                    guards.append(guards[-1])
                    return
        guard = self.lock(lock, mode, nowait, deadline)
        with self._mutex:
            if self._is_closing:
                guard.unlock()
                raise ToozError("the coordinator has been stopped")
            self._held.setdefault(owner, []).append(guard)

    def lock(self, lock: bytes, mode: Mode, nowait: bool, deadline: Deadline) -> _native.Guard:
        request = self._native.lock((lock, mode, None), False, nowait)
        guard, needs_repair = wait_on_lock(self._native, deadline, request, lock)
        if needs_repair:
            # tooz cannot say so, and has no data to repair. The mark stays for whoever has.
            LOG.warning("lock %r is unrecovered or suspect, and is taken all the same", lock)
        return guard

    def has(self, owner: Hashable) -> bool:
        return owner in self._held

    def release(self, owner: Hashable) -> bool:
        """Says whether the owner had it until now."""
        with self._mutex:
            guards = self._held.get(owner)
            if not guards:
                return False
            guard = guards.pop()
            if not guards:
                del self._held[owner]
            was_valid = self._native.is_valid()
            if guard in guards:
                return was_valid
        try:
            wait_on_lock(self._native, Deadline(self.timeout), guard.release())
        except TimedOutError:
            # The release goes on, and the lease ends the hold if it never arrives.
            return was_valid
        except ENDED:
            return False
        return True

    def close(self) -> None:
        with self._mutex:
            self._is_closing = True
            held, self._held = self._held, {}
        for guards in held.values():
            for guard in guards:
                guard.unlock()
        self.board.clear()
        try:
            with contextlib.suppress(*ENDED):
                self.client.close(timeout=self.timeout)
        except TimedOutError:
            LOG.warning("no server has confirmed the close, so the locks stay for the lease")


class Sessions:
    """One process's sessions, of which only the last is alive."""

    def __init__(self, settings: Settings, *, is_started: bool) -> None:
        self.current: Session | None = None
        self._settings = settings
        self._is_started = is_started
        self._mutex = threading.Lock()

    def start(self) -> None:
        try:
            self.current = Session(self._settings)
        except Error as error:
            raise _translate(error) from error
        self._is_started = True

    def stop(self) -> None:
        with self._mutex:
            session, self.current, self._is_started = self.current, None, False
        if session:
            session.close()

    def call(self, act: Callable[[Session], T]) -> T:
        """Tries once more with a new session if this one has ended. It raises tooz's exceptions."""
        try:
            session = self.current or self._replace(None)
            try:
                return act(session)
            # A green thread that a fork has copied must not join here, where nobody would stop it.
            except (LostError, ClosedError):
                return act(self._replace(session))
        except Error as error:
            raise _translate(error) from error

    def _replace(self, ended: Session | None) -> Session:
        with self._mutex:
            if not self._is_started:
                raise ToozError("the coordinator is not started")
            if ended and self.current is ended:
                LOG.warning("the session is lost, and its locks with it; joining again")
                self.current = None
            self.current = self.current or Session(self._settings)
            return self.current


def _translate(error: Error) -> ToozError:
    if isinstance(error, ENDED):
        return coordination.ToozConnectionError(str(error))
    if isinstance(error, TimedOutError):
        return coordination.OperationTimedOut(str(error))
    return ToozError(str(error))
