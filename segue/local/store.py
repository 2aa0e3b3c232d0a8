"""The folder in which `segue up` keeps what NATS stores, from one run to the next."""

import fcntl
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from segue_schemas.errors import SetupError

_PRIVATE = 0o700


@dataclass(frozen=True)
class Store:
    folder: Path
    lock: int
    """The descriptor that holds the lock. nats-server inherits it, so the store stays locked while either runs."""


def default_data_dir(served_name: str) -> Path:
    """The digest keeps apart names that differ only in characters which a folder's name cannot have."""
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    if not state.is_absolute():
        state = Path.home() / ".local/state"
    readable = re.sub(r"[^A-Za-z0-9_-]", "_", served_name)[-64:]
    return state / "segue" / f"{readable}-{hashlib.sha256(os.fsencode(served_name)).hexdigest()[:8]}"


@contextmanager
def open_store(data_dir: Path) -> Iterator[Store]:
    """The store holds prompts, so it is a private folder inside `data_dir`, which may have other uses."""
    folder = data_dir.expanduser().absolute() / "nats"
    with ExitStack() as stack:
        try:
            folder.parent.mkdir(_PRIVATE, parents=True, exist_ok=True)
            folder.mkdir(_PRIVATE, exist_ok=True)
            folder.chmod(_PRIVATE)
            lock = stack.enter_context((folder / "lock").open("w"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(
                f"another `segue up` is using the store in {folder.parent}: "
                "stop it, or give this one another --data-dir, or --ephemeral"
            ) from None
        except OSError as error:
            raise SetupError(
                f"cannot keep the store in {folder.parent}: {error.strerror}. Choose another --data-dir, or --ephemeral"
            ) from None
        yield Store(folder, lock.fileno())
