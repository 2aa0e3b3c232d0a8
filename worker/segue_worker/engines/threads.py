"""For an engine's calls that may never return."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_T = TypeVar("_T")


def on_daemon_thread(call: Callable[[], _T]) -> Future[_T]:
    """Unlike an executor's thread, this one can be abandoned."""
    future: Future[_T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name=call.__name__, daemon=True).start()
    return future
