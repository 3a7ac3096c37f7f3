"""Passes the library's log on to the logger `heirlock`."""

from __future__ import annotations

import contextlib
import logging
import threading

from . import _native
from ._errors import ForkedError
from ._wait import NEVER, wait

LOG = logging.getLogger("heirlock")
LOG.addHandler(logging.NullHandler())


def start() -> None:
    """Starts the thread that does so, unless this process has it."""
    if feed := _native.open_log():
        threading.Thread(target=_forward, args=[feed], name="heirlock-log", daemon=True).start()


def _forward(feed: _native._Feed[tuple[int, str]]) -> None:
    with contextlib.suppress(ForkedError):
        while item := wait(NEVER, feed):
            (level, line), feed = item
            LOG.log(level, "%s", "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line))
