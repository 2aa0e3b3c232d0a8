"""Ties the lives of vLLM's processes to the worker's: no shorter, and no longer."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import connection, resource_tracker

_POLL_S = 0.1


@contextmanager
def children_ignore_signals() -> Iterator[None]:
    """Processes that this thread starts, and theirs, never receive SIGTERM or SIGINT.

    A terminal and systemd signal every process of a worker, and vLLM would drop the requests that the drain is
    about to move. It replaces an inherited handler, but keeps an inherited mask.
    """
    resource_tracker.ensure_running()  # Its first start would unblock both signals.
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def die_with_parent() -> None:
    """In a process that `multiprocessing` is starting, makes it end with its parent, however that ends.

    An orphan would keep its GPU. Linux's parent-death signal is no use: it follows the thread that loaded the model.
    """
    if multiprocessing.current_process().name != "MainProcess":
        threading.Thread(target=_watch_parent, name="parent-watch", daemon=True).start()


def _watch_parent() -> None:
    # The parent is known only once the process has unpickled its arguments.
    while (parent := multiprocessing.parent_process()) is None:
        time.sleep(_POLL_S)
    parent.join()
    os.kill(os.getpid(), signal.SIGKILL)


def die_with_children() -> None:
    """Ends vLLM's engine process as soon as one of its ranks ends.

    It would first wait up to 9 s for the other ranks to stop, and the worker's streams would pause for as long.
    """
    ranks = {child.sentinel: child.name for child in multiprocessing.active_children()}

    def watch() -> None:
        ended = connection.wait(ranks)
        names = ", ".join(name for sentinel, name in ranks.items() if sentinel in ended)
        print(f"vLLM's engine stops, as {names} has ended", file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="rank-watch", daemon=True).start()
