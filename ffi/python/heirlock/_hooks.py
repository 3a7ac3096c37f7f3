"""Calls the hooks, one at a time, until the session has ended."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass

from . import _native
from ._errors import ForkedError
from ._log import LOG
from ._values import Flush, Invalidation, Mode
from ._wait import NEVER, wait, wait_async


@dataclass(frozen=True)
class Hooks:
    on_flush: Callable[[Flush], object] | None
    on_invalidate: Callable[[Invalidation], object] | None

    def __post_init__(self) -> None:
        for hook in self.on_flush, self.on_invalidate:
            if hook is not None and not callable(hook):
                raise TypeError(f"a hook must be callable, and {hook!r} is not")

    def __bool__(self) -> bool:
        return self.on_flush is not None or self.on_invalidate is not None

    def serve(self, feed: _native._Feed[_native.Chore]) -> None:
        with contextlib.suppress(ForkedError):
            while item := wait(NEVER, feed):
                chore, feed = item
                try:
                    # To pass for done would hand the lock on unflushed.
                    if inspect.isawaitable(self._call(chore)):
                        raise TypeError("a Client cannot await a hook; use an AsyncClient")
                # Even eventlet's `Timeout`: without this thread, no lock is ever flushed again.
                except BaseException as error:
                    _finish(chore, error)
                else:
                    _finish(chore, None)

    async def serve_async(self, feed: _native._Feed[_native.Chore]) -> None:
        try:
            while item := await wait_async(NEVER, feed):
                chore, feed = item
                try:
                    # This tells a `CancelledError` within the hook from the end of this task.
                    (error,) = await asyncio.gather(self._call_async(chore), return_exceptions=True)
                except BaseException as end:
                    chore.finish(repr(end))
                    raise
                _finish(chore, error)
        finally:
            feed.cancel()

    async def _call_async(self, chore: _native.Chore) -> None:
        if inspect.isawaitable(work := self._call(chore)):
            await work

    def _call(self, chore: _native.Chore) -> object:
        mode, keep = Mode(chore.mode), Mode(chore.keep) if chore.keep else None
        if chore.token is None:
            assert self.on_invalidate is not None
            return self.on_invalidate(Invalidation(chore.lock_id, chore.range, mode, keep))
        assert self.on_flush is not None
        return self.on_flush(Flush(chore.lock_id, chore.range, chore.token, mode, keep))


def _finish(chore: _native.Chore, error: BaseException | None) -> None:
    if error is None:
        chore.finish(None)
    else:
        chore.finish(repr(error))
        LOG.warning("a hook has raised an exception", exc_info=error)
