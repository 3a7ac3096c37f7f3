"""Lets each session show the others more bytes than it can publish.

It publishes `MAGIC`, the length, a digest and as many of the bytes as fit. Each further 14 bytes
are spelt by the start and the end of a range that it holds of a lock of their own, where anyone can
inspect them. Value blocks would not do: a server that crashes loses those, but holds are restated.

Coordinators of different releases meet in a cluster, so this format can only be added to.
"""

from __future__ import annotations

import hashlib
import struct
import time

from tooz import ToozError

from .._blocking import Client, Guard
from .._errors import UnrecoveredError
from .._guard import Guards
from .._values import Mode
from .._wait import Deadline, wait

BYTES_MAX = 16 * 1024

MAGIC = b"tooz\x01"
HEAD = struct.Struct("!5sH16s")
PUBLISHED_MAX = 256
HALF = 7
PIECE = 2 * HALF
END_BASE = 1 << 8 * HALF
# A client may have 1,024 unanswered questions for each shard.
QUESTIONS_MAX = 256
RETRY_PAUSE = 0.05


class Board:
    """Its user makes one call at a time, though `clear` may come at any."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._shown: bytes | None = None
        self._pieces: Guards[Guard] = Guards([])
        # By what was published, which has the digest.
        self._known: dict[bytes, bytes] = {}

    def show(self, data: bytes, deadline: Deadline) -> None:
        """When it returns, every later `read` finds these bytes."""
        if data == self._shown:
            return
        if len(data) > BYTES_MAX:
            raise ToozError(
                f"a coordinator's member id, groups and capabilities may take {BYTES_MAX} bytes "
                f"together, and these would take {len(data)}"
            )
        head, room = HEAD.pack(MAGIC, len(data), _digest(data)), PUBLISHED_MAX - HEAD.size
        locks = _piece_locks(self._client.session, head)
        ranges = (_spell(data[at : at + PIECE]) for at in range(room, len(data), PIECE))
        wanted = [(lock, Mode.PR, it) for lock, it in zip(locks, ranges, strict=True)]
        try:
            pieces = self._client.lock_all(wanted, exact=True, timeout=deadline.left())
        except UnrecoveredError as error:
            # After a restore of the server's record, every lock is suspect.
            pieces = error.take()
        self._client.publish(head + data[:room])
        self._pieces.unlock()
        self._pieces, self._shown = pieces, None
        # It follows the publication on one connection.
        self._client.members(timeout=deadline.left())
        self._shown = data

    def read(self, deadline: Deadline) -> dict[int, bytes]:
        """What each of the other sessions shows."""
        # A watcher remembers what the members published while they find a restarted server.
        self._client.watch_members()
        while True:
            published = {
                it.session: it.published
                for it in self._client.members(timeout=deadline.left())
                if it.published.startswith(MAGIC)
                and len(it.published) >= HEAD.size
                and it.session != self._client.session
            }
            found = {
                session: self._known.get(it) or self._fetch(session, it, deadline)
                for session, it in published.items()
            }
            shown = {session: data for session, data in found.items() if data is not None}
            self._known = {published[session]: data for session, data in shown.items()}
            if len(shown) == len(found):
                return shown
            # One has changed its bytes or left meanwhile, or has yet to restate its holds.
            time.sleep(RETRY_PAUSE)

    def clear(self) -> None:
        self._pieces.unlock()

    def _fetch(self, session: int, published: bytes, deadline: Deadline) -> bytes | None:
        head, data = published[: HEAD.size], published[HEAD.size :]
        locks = _piece_locks(session, head)
        for first in range(0, len(locks), QUESTIONS_MAX):
            questions = [self._client._native.inspect(it) for it in locks[first:][:QUESTIONS_MAX]]
            for question in questions:
                holders = wait(deadline, question)[0]
                data += b"".join(_read(it) for _, holder, _, it, _ in holders if holder == session)
        _, length, digest = HEAD.unpack(head)
        return data[:length] if _digest(data[:length]) == digest else None


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def _piece_locks(session: int, head: bytes) -> list[bytes]:
    starts = range(PUBLISHED_MAX - HEAD.size, HEAD.unpack(head)[1], PIECE)
    return [head + struct.pack("!QH", session, start) for start in starts]


def _spell(piece: bytes) -> range:
    end, start = divmod(int.from_bytes(piece.ljust(PIECE, b"\0"), "little"), END_BASE)
    return range(start, END_BASE + end)


def _read(spelt: range) -> bytes:
    start, end = spelt.start % END_BASE, spelt.stop % END_BASE
    return (end * END_BASE + start).to_bytes(PIECE, "little")
