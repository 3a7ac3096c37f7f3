"""What clients do without waiting, which is the same in threads and in tasks."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterable

from . import _log, _native
from ._errors import UnrecoveredError
from ._guard import UNRECOVERED, G, Guards
from ._hooks import Hooks
from ._values import Backup, Claim, Lock, LockState, Mode, Options, Party, Wanted
from ._wait import Deadline

CLOSE_TIMEOUT = 30.0
CLOSE_HINT = "; is a guard still held, a hook stuck, or the server out of reach?"


def start_joining(
    servers: str, hooks: Hooks, options: Options
) -> tuple[_native.Operation[_native.Client], _native._Feed[_native.Chore]]:
    _log.start()
    flushes, invalidates = hooks.on_flush is not None, hooks.on_invalidate is not None
    return _native.connect(servers, flushes=flushes, invalidates=invalidates, **options)


class BaseClient:
    # Until it has joined there is nothing to warn of.
    _is_ending = True

    def _joined(self, native: _native.Client) -> None:
        self._native = native
        self._unrecovered: weakref.WeakValueDictionary[int, UnrecoveredError]
        self._unrecovered = weakref.WeakValueDictionary()
        self._is_ending = False

    @property
    def node(self) -> int:
        """This session's node."""
        return self._native.node

    @property
    def session(self) -> int:
        """This session's id."""
        return self._native.session

    @property
    def cluster(self) -> str:
        """The cluster's id, as `heirlock status` shows it."""
        return self._native.cluster

    def is_valid(self) -> bool:
        """Whether the session's locks can be trusted now: not in jeopardy, and not ended."""
        return self._native.is_valid()

    def name_lock(self, name: str) -> int:
        """Gives the lock's number, and tells the server the name for its listings."""
        return self._native.name_lock(name)

    def publish(self, data: bytes) -> None:
        """Shows up to 256 bytes to whoever lists the members, in place of the last."""
        self._native.publish(data)

    def watch_members(self) -> None:
        """Asks for a notice of each member, and then of every change."""
        self._native.watch_members()

    def watch_backup(self) -> None:
        """Asks for a notice whenever this session's backup is absent, or present again."""
        self._native.watch_backup()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} node {self.node} session {self.session}>"

    def __del__(self) -> None:
        if not self._is_ending and self.is_valid():
            message = f"unclosed {self!r}; its session fails when the lease ends"
            warnings.warn(message, ResourceWarning, stacklevel=1)

    def _guard(self, kind: type[G], lock: Lock, answer: tuple[_native.Guard, bool]) -> G:
        guard = kind(self, answer[0])
        if answer[1]:
            raise self._needs_repair(f"lock {lock!r}", guard)
        return guard

    def _guards(
        self, kind: type[G], wanted: list[_native._Wanted], answer: tuple[list[_native.Guard], bool]
    ) -> Guards[G]:
        by_id = {native.lock_id: kind(self, native) for native in answer[0]}
        guards = Guards(by_id[_native.lock_id(lock)] for lock, _, _ in wanted)
        if answer[1]:
            raise self._needs_repair("part of the set", guards)
        return guards

    def _needs_repair(self, subject: str, granted: object) -> UnrecoveredError:
        error = UnrecoveredError(UNRECOVERED.format(subject), granted)
        self._unrecovered[id(error)] = error
        return error

    def _set_backup(self, backup: Backup, naming: int | None) -> _native.Operation[object]:
        if naming is None:
            return self._native.set_backup(backup)
        if not isinstance(backup, int):
            raise TypeError(f"only a node can have a naming, not {backup!r}")
        return self._native.name_backup(backup, naming)

    def _close(self, timeout: float | None) -> tuple[Deadline, _native.Operation[object]]:
        deadline = Deadline(timeout, CLOSE_HINT)
        self._is_ending = True
        # One of these may be the very exception that is ending the client's `with`.
        for error in list(self._unrecovered.values()):
            if error._granted is not None:
                error.take().unlock()
        return deadline, self._native.close()

    def _abandon(self, timeout: float | None) -> tuple[Deadline, _native.Operation[object]]:
        deadline = Deadline(timeout)
        self._is_ending = True
        return deadline, self._native.abandon()


def wanted_items(locks: Iterable[Wanted]) -> list[_native._Wanted]:
    def spell_out(lock: Lock, mode: Mode = Mode.EX, range: range | None = None) -> _native._Wanted:
        # A mode is a `str`, so the two halves of one item would pass for two locks.
        if isinstance(lock, Mode):
            raise TypeError(f"{lock!r} is no lock; give a list, as in [(lock, mode)]")
        return lock, mode, range

    _check_several(locks)
    return [spell_out(*it) if isinstance(it, tuple) else spell_out(it) for it in locks]


def claim_items(locks: Iterable[Claim]) -> list[tuple[Lock, range | None]]:
    _check_several(locks)
    return [it if isinstance(it, tuple) else (it, None) for it in locks]


def _check_several(locks: object) -> None:
    # Each of its characters would pass for a lock.
    if isinstance(locks, str | bytes):
        raise TypeError(f"expected a list of locks, not {locks!r}")


def lock_state(fields: tuple[list[_native._Party], list[_native._Party], int, int]) -> LockState:
    def parties(rows: list[_native._Party]) -> list[Party]:
        return [Party(row[0], row[1], Mode(row[2]), row[3], row[4]) for row in rows]

    holders, waiters, holder_count, waiter_count = fields
    return LockState(parties(holders), parties(waiters), holder_count, waiter_count)
