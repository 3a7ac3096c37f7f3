"""What each coordinator says about groups, and what that adds up to.

Nobody can change another's record. So each making of a group and each joining has a random stamp,
and a coordinator deletes a group or removes a member by listing the stamp as revoked, until no
record has it any more.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tooz import utils


def new_stamp() -> bytes:
    return os.urandom(8)


class Entry(NamedTuple):
    """A group that the coordinator has made or joined. It has a seat while it is a member."""

    stamp: bytes
    seat: bytes = b""
    capabilities: bytes = b""


@dataclass(frozen=True)
class Record:
    member: bytes
    groups: dict[bytes, Entry] = field(default_factory=dict)
    revoked: frozenset[bytes] = frozenset()

    def encode(self) -> bytes:
        groups = [[name, *entry] for name, entry in self.groups.items()]
        return utils.dumps([self.member, groups, sorted(self.revoked)])

    @staticmethod
    def decode(data: bytes) -> Record:
        # A later release may add to the end of each list.
        member, groups, revoked, *_ = utils.loads(data)
        return Record(member, {it[0]: Entry(*it[1:4]) for it in groups}, frozenset(revoked))

    def having(self, group: bytes, entry: Entry) -> Record:
        return replace(self, groups=self.groups | {group: entry})

    def revoking(self, stamps: set[bytes]) -> Record:
        return replace(self, revoked=self.revoked | stamps)


class View:
    """This coordinator's record and, by session, those of the others."""

    def __init__(self, own: Record, others: dict[int, Record]) -> None:
        self.others = others
        self._revoked = own.revoked.union(*(it.revoked for it in others.values()))
        groups = {
            name: Entry(entry.stamp) if entry.seat in self._revoked else entry
            for name, entry in own.groups.items()
            if entry.stamp not in self._revoked
        }
        entries = (entry for it in others.values() for entry in it.groups.values())
        in_use = (stamp for entry in entries for stamp in (entry.stamp, entry.seat))
        self.own = Record(own.member, groups, own.revoked.intersection(in_use))
        """Without what is revoked, and revoking only what another still has."""

    def groups(self) -> set[bytes]:
        return {name for _, name, _ in self._entries(None)}

    def stamps(self, group: bytes) -> set[bytes]:
        """There are several if it was made again while a coordinator that had it was cut off."""
        return {entry.stamp for _, _, entry in self._entries(group)}

    def seats(self, group: bytes) -> list[tuple[bytes, Entry]]:
        entries = ((member, entry) for member, _, entry in self._entries(group))
        return [it for it in entries if it[1].seat and it[1].seat not in self._revoked]

    def _entries(self, group: bytes | None) -> Iterator[tuple[bytes, bytes, Entry]]:
        for record in (*self.others.values(), self.own):
            for name in record.groups if group is None else record.groups.keys() & {group}:
                if record.groups[name].stamp not in self._revoked:
                    yield record.member, name, record.groups[name]
