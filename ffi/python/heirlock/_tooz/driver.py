"""tooz's coordinator."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar, cast

from tooz import ToozError, coordination, utils
from tooz.coordination import Characteristics, CoordAsyncResult

from .._log import LOG
from .groups import Groups
from .lock import Lock
from .session import Sessions
from .settings import Settings

if TYPE_CHECKING:
    from oslo_utils.netutils import SplitResult

T = TypeVar("T")
Capabilities = dict[str, Any]

# tooz's heart sleeps for half of it.
BEAT = 10.0


class HeirlockDriver(coordination.CoordinationDriverCachedRunWatchers):
    """Locks, groups and leaders on a Heirlock server. docs/python.md describes the URL."""

    CHARACTERISTICS = (
        Characteristics.DISTRIBUTED_ACROSS_THREADS,
        Characteristics.DISTRIBUTED_ACROSS_PROCESSES,
        Characteristics.DISTRIBUTED_ACROSS_HOSTS,
        # As with ZooKeeper: the session lives while the process does, whether or not it beats.
        Characteristics.NON_TIMEOUT_BASED,
        Characteristics.CAUSAL,
    )

    def __init__(self, member_id: bytes, parsed_url: SplitResult, options: dict[str, Any]) -> None:
        super().__init__(_bytes(member_id), parsed_url, options)
        self._settings = Settings.parse(parsed_url, options)
        self._reset()
        _drivers.add(self)

    def _reset(self) -> None:
        self._sessions = Sessions(self._settings, is_started=self.is_started)
        self._groups = Groups(self._member_id, self._sessions)

    def _forget_parent(self) -> None:
        """The locks and memberships stay the parent's, and the child joins at its first call."""
        self._reset()
        self._joined_groups.clear()
        self.heart = coordination.Heart(self)

    def _start(self) -> None:
        self._reset()
        self._sessions.start()

    def stop(self) -> None:
        # The session's end leaves them all at once.
        self._joined_groups.clear()
        super().stop()

    def _stop(self) -> None:
        self._sessions.stop()

    def heartbeat(self) -> float:
        """The lease needs none. It rejoins groups after a lost session, and takes in removals."""
        if self._groups.is_used:
            try:
                self._groups.view()
            except ToozError as error:
                # The heart would try again for ever, and `stop` would wait for it.
                LOG.warning("cannot refresh the groups: %s", error)
        return BEAT

    def get_lock(self, name: bytes) -> Lock:
        return Lock(name, lambda: self._sessions)

    def create_group(self, group_id: bytes) -> CoordAsyncResult[None]:
        return _result(lambda: self._groups.create(_bytes(group_id)))

    def delete_group(self, group_id: bytes) -> CoordAsyncResult[None]:
        return _result(lambda: self._groups.delete(_bytes(group_id)))

    def get_groups(self) -> CoordAsyncResult[list[bytes]]:
        return _result(lambda: sorted(self._groups.view().groups()))

    def join_group(
        self, group_id: bytes, capabilities: Capabilities | None = None
    ) -> CoordAsyncResult[None]:
        return _result(lambda: self._join(group_id, capabilities, may_create=False))

    def join_group_create(self, group_id: bytes, capabilities: Capabilities | None = None) -> None:
        """In one step. tooz's own sleeps for a second between making the group and joining it."""
        self._join(group_id, capabilities, may_create=True)

    def _join(
        self, group_id: bytes, capabilities: Capabilities | None, *, may_create: bool
    ) -> None:
        self._groups.join(_bytes(group_id), utils.dumps(capabilities), may_create=may_create)
        self._joined_groups.add(group_id)

    def leave_group(self, group_id: bytes) -> CoordAsyncResult[None]:
        def leave() -> None:
            self._groups.leave(_bytes(group_id))
            self._joined_groups.discard(group_id)

        return _result(leave)

    def update_capabilities(
        self, group_id: bytes, capabilities: Capabilities
    ) -> CoordAsyncResult[None]:
        return _result(lambda: self._groups.update(_bytes(group_id), utils.dumps(capabilities)))

    def get_members(self, group_id: bytes) -> CoordAsyncResult[set[bytes]]:
        return _result(lambda: set(self._groups.members(_bytes(group_id))))

    def get_members_with_capabilities(
        self, group_id: bytes
    ) -> CoordAsyncResult[dict[bytes, Capabilities | None]]:
        def get() -> dict[bytes, Capabilities | None]:
            members = self._groups.members(_bytes(group_id))
            return {member: utils.loads(it) for member, it in members.items()}

        return _result(get)

    def get_member_capabilities(
        self, group_id: bytes, member_id: bytes
    ) -> CoordAsyncResult[Capabilities | None]:
        return _result(lambda: self._capabilities(group_id, member_id))

    def get_member_info(
        self, group_id: bytes, member_id: bytes
    ) -> CoordAsyncResult[dict[str, Any]]:
        return _result(lambda: {"capabilities": self._capabilities(group_id, member_id)})

    def _capabilities(self, group_id: bytes, member_id: bytes) -> Any:
        return utils.loads(self._groups.capabilities(_bytes(group_id), _bytes(member_id)))

    def get_leader(self, group_id: bytes) -> CoordAsyncResult[bytes]:
        # tooz's own tests expect None where there is no leader.
        return _result(lambda: cast(bytes, self._groups.leader(_bytes(group_id))))

    def stand_down_group_leader(self, group_id: bytes) -> bool:
        return self._groups.stand_down(_bytes(group_id))

    def run_elect_coordinator(self) -> None:
        for group_id, hooks in list(self._hooks_elected_leader.items()):
            if hooks and self._groups.run_for_leader(_bytes(group_id)):
                hooks.run(coordination.LeaderElected(group_id, self._member_id))

    def run_watchers(self, timeout: float | None = None) -> list[Any]:
        results = super().run_watchers(timeout)
        self.run_elect_coordinator()
        return results


def _bytes(name: str | bytes) -> bytes:
    return utils.to_binary(name, "utf-8")


def _result(call: Callable[[], T]) -> CoordAsyncResult[T]:
    """The call is made at once, so that no thread is needed, and a fork leaves none behind."""
    future: Future[T] = Future()
    try:
        future.set_result(call())
    except ToozError as error:
        future.set_exception(error)
    return coordination.CoordinatorResult(future)


def _after_fork() -> None:
    for driver in list(_drivers):
        driver._forget_parent()


_drivers: weakref.WeakSet[HeirlockDriver] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
