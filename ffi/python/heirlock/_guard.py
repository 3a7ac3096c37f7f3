"""What guards do without waiting, which is the same in threads and in tasks."""

from __future__ import annotations

import builtins
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar, overload

from . import _native
from ._errors import UnrecoveredError, UsageError
from ._values import END, Mode

if TYPE_CHECKING:
    from typing_extensions import Self

    from ._client import BaseClient

UNRECOVERED = "storage may lack a failed writer's data for {}; take() it, repair it, then settle()"


class BaseGuard:
    __slots__ = ("__weakref__", "_client", "_native")

    def __init__(self, client: BaseClient, native: _native.Guard) -> None:
        self._client = client
        self._native = native

    @property
    def lock_id(self) -> int:
        """The lock's number, as `heirlock.lock_id` gives it."""
        return self._native.lock_id

    @property
    def range(self) -> builtins.range:
        """This guard's bytes. A whole lock is `range(0, END)`."""
        return self._native.range

    @property
    def mode(self) -> Mode:
        """This guard's mode. The session's hold may be stronger."""
        return Mode(self._native.mode)

    @property
    def token(self) -> int:
        """The fencing token, to send with each read and write."""
        return self._native.token

    @property
    def value(self) -> bytes | None:
        """The 32-byte value block, or None if it is invalid.

        Setting it takes PW or EX on the whole lock. Fewer bytes are filled up with zeros.
        """
        return self._native.value()

    @value.setter
    def value(self, value: bytes) -> None:
        self._native.set_value(value)

    def is_valid(self) -> bool:
        """Whether the lock can be trusted now: not unlocked, not in jeopardy and not lost."""
        return not self._native.is_unlocked() and self._client.is_valid()

    def is_recalled(self) -> bool:
        """Whether another session wants a mode that this guard blocks, or this one is ending."""
        return self._native.is_recalled()

    def is_unrecovered(self) -> bool:
        """Whether storage may lack a failed writer's data for any of this guard's bytes."""
        return bool(self._native.unrecovered_ranges())

    def unrecovered_ranges(self) -> list[builtins.range]:
        """The bytes for which storage may lack a failed writer's data."""
        return self._native.unrecovered_ranges()

    def is_suspect(self) -> bool:
        """Whether the server has lost track of which locks are unrecovered."""
        return self._native.is_suspect()

    def settle(self) -> None:
        """Vouches that the data under this PW or EX guard is durably whole again."""
        self._native.settle()

    def split_off(self, at: int) -> Self:
        """Keeps the bytes below `at`, and gives a guard on the rest."""
        return type(self)(self._client, self._native.split_off(at))

    def downgrade(self, mode: Mode) -> None:
        """Moves to a weaker mode at once. The server hears when someone wants the room."""
        self._native.downgrade(mode)

    def unlock(self) -> None:
        """Unlocks, as the end of `with` does, unless that has been done. The lock stays cached."""
        self._native.unlock()

    def __enter__(self) -> Self:
        if self._native.is_unlocked():
            raise UsageError("the guard has been unlocked; lock again for a new one")
        return self

    def __exit__(self, *_: object) -> None:
        self._native.unlock()

    def __repr__(self) -> str:
        part = "" if self.range == range(END) else f" {self.range}"
        state = "unlocked" if self._native.is_unlocked() else f"token {self.token}"
        return f"<{type(self).__name__} {self.lock_id:#x}{part} {self.mode.name} {state}>"

    def _upgraded(self, needs_repair: bool) -> None:
        if needs_repair:
            raise UnrecoveredError(UNRECOVERED.format("the upgraded lock"), self)


G = TypeVar("G", bound=BaseGuard)


class Guards(Sequence[G]):
    """The guards of `lock_all`, one for each item and in their order.

    Items that name the same lock share a guard.
    """

    def __init__(self, guards: Iterable[G]) -> None:
        self._guards = list(guards)

    @overload
    def __getitem__(self, index: int) -> G: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[G]: ...
    def __getitem__(self, index: int | slice) -> G | Sequence[G]:
        return self._guards[index]

    def __iter__(self) -> Iterator[G]:
        return iter(self._guards)

    def __len__(self) -> int:
        return len(self._guards)

    def unlock(self) -> None:
        """Unlocks them all, as the end of `with` does."""
        for guard in self._guards:
            guard.unlock()

    def __enter__(self) -> Self:
        for guard in self._guards:
            guard.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.unlock()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.unlock()

    def __repr__(self) -> str:
        return f"Guards({self._guards})"


class BaseInherited:
    __slots__ = ("_client", "_native")

    def __init__(self, client: BaseClient, native: _native.Inherited) -> None:
        self._client = client
        self._native = native

    @property
    def lock_id(self) -> int:
        """The lock's number, as `heirlock.lock_id` gives it."""
        return self._native.lock_id

    @property
    def inherited_from(self) -> int:
        """The failed session."""
        return self._native.inherited_from

    @property
    def mode(self) -> Mode:
        """The failed session's mode, or PW if the claim is unverified."""
        return Mode(self._native.mode)

    @property
    def token(self) -> int:
        """The fencing token, which is higher than the failed session's."""
        return self._native.token

    def ranges(self) -> list[range]:
        """The bytes that were inherited. Flush only these."""
        return self._native.ranges()

    def too_late(self) -> list[range]:
        """The claimed bytes that had been handed on. Write nothing there, and report the loss."""
        return self._native.too_late()

    def is_unverified(self) -> bool:
        """Whether a restarted server took the claim on trust."""
        return self._native.is_unverified

    def is_valid(self) -> bool:
        """Whether the hold can be trusted now: not released, not in jeopardy and not lost."""
        return not self._native.is_unlocked() and self._client.is_valid()

    def is_recalled(self) -> bool:
        """Whether someone waits for this lock. Flush such locks first."""
        return self._native.is_recalled()

    def unlock(self) -> None:
        """Releases it unsettled, as the end of `with` does, unless it has been released."""
        self._native.unlock()

    def __enter__(self) -> Self:
        if self._native.is_unlocked():
            raise UsageError("the inherited hold has been released")
        return self

    def __exit__(self, *_: object) -> None:
        self._native.unlock()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.lock_id:#x} {self.mode.name} token {self.token}>"
