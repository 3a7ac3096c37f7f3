"""Calls the hooks, one at a time, until the session has ended."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from . import _native
from ._errors import ForkedError
from ._log import LOG
from ._values import Flush, Invalidation, Mode
from ._wait import Deadline, wait, wait_async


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
            while item := wait(Deadline(None), feed):
                chore, feed = item
                with _finishing(chore):
                    # To pass for done would hand the lock on unflushed.
                    if inspect.isawaitable(self._call(chore)):
                        raise TypeError("a Client cannot await a hook; use an AsyncClient")

    async def serve_async(self, feed: _native._Feed[_native.Chore]) -> None:
        try:
            while item := await wait_async(Deadline(None), feed):
                chore, feed = item
                with _finishing(chore):
                    if inspect.isawaitable(work := self._call(chore)):
                        await work
        finally:
            feed.cancel()

    def _call(self, chore: _native.Chore) -> object:
        mode, keep = Mode(chore.mode), Mode(chore.keep) if chore.keep else None
        if chore.token is None:
            assert self.on_invalidate is not None
            return self.on_invalidate(Invalidation(chore.lock_id, chore.range, mode, keep))
        assert self.on_flush is not None
        return self.on_flush(Flush(chore.lock_id, chore.range, chore.token, mode, keep))


@contextlib.contextmanager
def _finishing(chore: _native.Chore) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        chore.finish(repr(error))
        if not isinstance(error, Exception):
            raise
        LOG.warning("a hook has raised an exception", exc_info=True)
    else:
        chore.finish(None)
