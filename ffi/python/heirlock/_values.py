"""Plain data. The fields are in the order of the tuples that `_native` gives."""

import builtins
import enum
import os
from dataclasses import dataclass
from typing import Final, Literal, NoReturn, TypeAlias, TypedDict

END: Final = 2**64 - 1
"""Where every lock's bytes end: `range(4096, END)` is all from 4096 on."""

Lock: TypeAlias = str | bytes | int
Backup: TypeAlias = int | Literal["write-through"] | None


class Mode(str, enum.Enum):
    """What a holder may do, and so who may hold the lock beside it."""

    NL = "nl"
    """Null: nothing. It keeps the value block alive."""
    CR = "cr"
    """Concurrent read: read while others write."""
    CW = "cw"
    """Concurrent write: write through while others do."""
    PR = "pr"
    """Protected read: the usual shared lock."""
    PW = "pw"
    """Protected write: write, beside CR readers only."""
    EX = "ex"
    """Exclusive."""

    # Otherwise `format` gives one text in Python 3.10 and another later.
    __str__ = str.__str__

    def __lt__(self, other: object) -> NoReturn:
        # As text, EX would be less than PR.
        raise TypeError("modes have no order; test for one as in `mode in (Mode.PW, Mode.EX)`")

    __le__ = __gt__ = __ge__ = __lt__


Wanted: TypeAlias = Lock | tuple[Lock, Mode] | tuple[Lock, Mode, range]
Claim: TypeAlias = Lock | tuple[Lock, range]


class Options(TypedDict, total=False):
    """The terms of a session. Times are in seconds, and None is the default of each."""

    space: str | None
    node: int | None
    backup: Backup
    lease: float | None
    recall_timeout: float | None
    connect_timeout: float | None
    cluster: str | None
    key_file: str | os.PathLike[str] | None
    encryption: Literal["preferred", "required", "off"] | None
    program: str | None
    cache_capacity: int | None
    spin: float | None


@dataclass(frozen=True, slots=True)
class Flush:
    """What `on_flush` is to write, with `token`. `keep` is the mode that is to remain, if any."""

    lock_id: int
    range: builtins.range
    token: int
    mode: Mode
    keep: Mode | None


@dataclass(frozen=True, slots=True)
class Invalidation:
    """What `on_invalidate` is to drop. `keep` is the mode that is to remain, if any."""

    lock_id: int
    range: builtins.range
    mode: Mode
    keep: Mode | None


@dataclass(frozen=True, slots=True)
class Notice:
    """News of the session or the cluster. The fields that its kind has no use for are None."""

    kind: Literal[
        "node-failed",
        "knowledge-lost",
        "jeopardy",
        "resumed",
        "inherited-recalled",
        "member-joined",
        "member-changed",
        "member-left",
        "backup-absent",
        "backup-present",
    ]
    node: int | None
    session: int | None
    naming: int | None
    lock_id: int | None
    range: builtins.range | None


@dataclass(frozen=True, slots=True)
class Member:
    """A live session. It chose its `label`, which may have control characters."""

    node: int
    session: int
    backup: Backup
    naming: int
    is_being_recovered: bool
    label: str
    published: bytes


@dataclass(frozen=True, slots=True)
class Party:
    """A session that holds or awaits a lock."""

    node: int
    session: int
    mode: Mode
    range: builtins.range
    inherited_from: int | None


@dataclass(frozen=True, slots=True)
class LockState:
    """Who holds and who awaits a lock. Each list stops at 100 entries; the counts do not."""

    holders: list[Party]
    waiters: list[Party]
    holder_count: int
    waiter_count: int
