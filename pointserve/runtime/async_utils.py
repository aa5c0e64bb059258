"""Cancellation helpers for asyncio."""

import asyncio
from collections.abc import Awaitable, Callable


async def run_until_interrupted[T](work: Awaitable[T], interruption: Awaitable[object], error: Exception) -> T:
    """Return the result of `work`. If `interruption` completes first, cancel `work`, await it, and raise `error`."""
    task, watcher = asyncio.ensure_future(work), asyncio.ensure_future(interruption)
    watcher.add_done_callback(lambda _: task.cancel())
    try:
        return await task
    except asyncio.CancelledError:
        if watcher.done():
            raise error from None
        raise
    finally:
        watcher.cancel()


async def await_shielded[T](future: "asyncio.Future[T]", on_cancel: Callable[[], object] = bool) -> T:
    """Await `future`. If cancelled, call `on_cancel` and wait for `future` before re-raising.

    A thread cannot be stopped, so this holds the admission reservation until the thread has freed its memory.
    """
    try:
        await asyncio.wait([future])  # unlike asyncio.shield, it logs no error if cancelled work then raises
    except asyncio.CancelledError:
        on_cancel()
        await asyncio.gather(future, return_exceptions=True)
        raise
    return future.result()


async def run_in_thread[T](function: Callable[[], T], inline: bool = False) -> T:
    """Call `function` on the default executor, or with `inline` on the event loop, which is faster for short calls."""
    if inline:
        return function()
    return await await_shielded(asyncio.get_running_loop().run_in_executor(None, function))
