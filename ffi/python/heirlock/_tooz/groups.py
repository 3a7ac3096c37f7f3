"""Groups and their leaders. A change of a group is made under that group's lock."""

from __future__ import annotations

import threading
from collections.abc import Callable

from tooz import coordination

from .._errors import WouldBlockError
from .._values import Mode
from .._wait import Deadline
from .records import Entry, Record, View, new_stamp
from .session import Session, Sessions

GROUP_LOCK = b"tooz/group/"
LEADER_LOCK = b"tooz/leader/"


class Groups:
    """It keeps this coordinator's record, and so can show it again after a lost session."""

    def __init__(self, member: bytes, sessions: Sessions) -> None:
        self._sessions = sessions
        self._member = member
        self._record = Record(member)
        self._mutex = threading.Lock()
        self.is_used = False

    def view(self) -> View:
        return self._sessions.call(lambda it: self._update(it, Deadline(it.timeout), None))

    def members(self, group: bytes) -> dict[bytes, bytes]:
        """With their capabilities."""
        view = _existing(self.view(), group)
        return {member: entry.capabilities for member, entry in view.seats(group)}

    def capabilities(self, group: bytes, member: bytes) -> bytes:
        if (found := self.members(group).get(member)) is None:
            raise coordination.MemberNotJoined(_text(group), _text(member))
        return found

    def create(self, group: bytes) -> None:
        def change(view: View) -> Record:
            if view.stamps(group):
                raise coordination.GroupAlreadyExist(_text(group))
            return view.own.having(group, Entry(new_stamp()))

        self._change(group, change)

    def delete(self, group: bytes) -> None:
        def change(view: View) -> Record:
            if _existing(view, group).seats(group):
                raise coordination.GroupNotEmpty(_text(group))
            return view.own.revoking(view.stamps(group))

        self._change(group, change)

    def join(self, group: bytes, capabilities: bytes, *, may_create: bool) -> None:
        def change(view: View) -> Record:
            if may_create and not view.stamps(group):
                return view.own.having(group, Entry(new_stamp(), new_stamp(), capabilities))
            if self._own_seats(view, group):
                raise coordination.MemberAlreadyExist(_text(group), _text(self._member))
            return view.own.having(group, Entry(min(view.stamps(group)), new_stamp(), capabilities))

        self._change(group, change)

    def leave(self, group: bytes) -> None:
        self._change(group, lambda view: self._unseated(view, group))

    def update(self, group: bytes, capabilities: bytes) -> None:
        def change(view: View) -> Record:
            record = self._unseated(view, group)
            return record.having(group, Entry(min(view.stamps(group)), new_stamp(), capabilities))

        self._change(group, change)

    def run_for_leader(self, group: bytes) -> bool:
        """Says whether this coordinator has just become the leader."""

        def run(session: Session) -> bool:
            lock = LEADER_LOCK + group
            # Others learn the leader's id from its record. This also notices a lost session.
            self._update(session, Deadline(session.timeout), None)
            if session.has(lock):
                return False
            try:
                session.acquire(
                    lock, lock, Mode.EX, nowait=True, deadline=Deadline(session.timeout)
                )
            except WouldBlockError:
                return False
            return True

        return self._sessions.call(run)

    def stand_down(self, group: bytes) -> bool:
        session = self._sessions.current
        return session is not None and session.release(LEADER_LOCK + group)

    def leader(self, group: bytes) -> bytes | None:
        def find(session: Session) -> bytes | None:
            deadline = Deadline(session.timeout)
            state = session.client.inspect(LEADER_LOCK + group, timeout=deadline.left())
            view = self._update(session, deadline, None)
            records = view.others | {session.client.session: view.own}
            leaders = (records[it.session] for it in state.holders if it.session in records)
            return next((it.member for it in leaders), None)

        return self._sessions.call(find)

    def _own_seats(self, view: View, group: bytes) -> set[bytes]:
        """Another coordinator may have joined under the same member id."""
        seats = _existing(view, group).seats(group)
        return {entry.seat for member, entry in seats if member == self._member}

    def _unseated(self, view: View, group: bytes) -> Record:
        if not (seats := self._own_seats(view, group)):
            raise coordination.MemberNotJoined(_text(group), _text(self._member))
        return view.own.revoking(seats)

    def _change(self, group: bytes, change: Callable[[View], Record]) -> None:
        def locked(session: Session) -> None:
            deadline = Deadline(session.timeout)
            guard = session.lock(GROUP_LOCK + group, Mode.EX, nowait=False, deadline=deadline)
            try:
                self._update(session, deadline, change)
            finally:
                guard.unlock()

        self._sessions.call(locked)

    def _update(
        self, session: Session, deadline: Deadline, change: Callable[[View], Record] | None
    ) -> View:
        with self._mutex:
            self.is_used = True
            others = {key: Record.decode(it) for key, it in session.board.read(deadline).items()}
            view = View(self._record, others)
            # What is revoked goes for good, even if the change is refused.
            session.board.show(view.own.encode(), deadline)
            self._record = view.own
            if change:
                view = View(change(view), others)
                session.board.show(view.own.encode(), deadline)
                self._record = view.own
            return view


def _existing(view: View, group: bytes) -> View:
    if not view.stamps(group):
        raise coordination.GroupNotCreated(_text(group))
    return view


def _text(name: bytes) -> str:
    # tooz's exceptions decode bytes, and fail on those that are not UTF-8.
    return name.decode(errors="backslashreplace")
