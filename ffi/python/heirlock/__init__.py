"""The client of the Heirlock lock server.

with heirlock.Client("tcp://127.0.0.1:7420") as client:
    with client.lock("volume/7") as guard:
        write(guard.token)
"""

from ._asyncio import AsyncClient, AsyncGuard, AsyncInherited
from ._blocking import Client, Guard, Inherited
from ._errors import (
    ClosedError,
    ConnectError,
    DeadlockError,
    Error,
    FlushError,
    ForkedError,
    LostError,
    RefusedError,
    SessionError,
    TimedOutError,
    UnrecoveredError,
    UsageError,
    WouldBlockError,
)
from ._guard import Guards
from ._native import lock_id
from ._values import END, Flush, Invalidation, LockState, Member, Mode, Notice, Party

__all__ = [
    "END",
    "AsyncClient",
    "AsyncGuard",
    "AsyncInherited",
    "Client",
    "ClosedError",
    "ConnectError",
    "DeadlockError",
    "Error",
    "Flush",
    "FlushError",
    "ForkedError",
    "Guard",
    "Guards",
    "Inherited",
    "Invalidation",
    "LockState",
    "LostError",
    "Member",
    "Mode",
    "Notice",
    "Party",
    "RefusedError",
    "SessionError",
    "TimedOutError",
    "UnrecoveredError",
    "UsageError",
    "WouldBlockError",
    "lock_id",
]

# Tracebacks and pickles then name the classes as users do, whichever file they are in.
for _name in __all__:
    if isinstance(_class := globals()[_name], type):
        _class.__module__ = __name__
