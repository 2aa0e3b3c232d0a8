"""A worker's timings and policies. Some have flags; docs/guarantees.md explains what the rest mean."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Settings:
    drain_timeout_s: float = 12.0
    stall_timeout_s: float = 60.0
    canary_interval_s: float = 10.0
    transfer_timeout_s: float = 30.0
    hang_timeout_s: float = 0.9
    """How long another worker may be silent before its requests are taken from it."""
    orphan_timeout_s: float = 10.0
    """How long a router may be silent before calls that depend on it are cancelled."""

    placement: Literal["cache", "any"] = "cache"
    standby_tokens: int | None = None
    probe_interval_s: float = 0.1
    gone_after_s: float = 15.0
    """A worker's silence can end a request only if it lasts this long, or if the worker had blocked itself."""
    calm_after_reconnect_s: float = 5.0
    """Others may need this long to reconnect too, so nobody is suspected meanwhile."""
    pull_s: float = 0.8
    """Shorter than `hang_timeout_s`, so that a frozen worker's pulls are gone when its requests are redelivered."""
    preempt_poll_s: float = 0.1
    tick_s: float = 1.0
    trim_s: float = 10.0
    checkpoint_records: int = 256
    """A takeover reads the journal from the checkpoint on, so checkpoints go by its length.
    A step that takes several records counts as one."""
    checkpoint_s: float = 15.0
    progress_tokens: int = 16
    """So many tokens under one owner clear a request's crashes, and expose it to pre-emption again."""
