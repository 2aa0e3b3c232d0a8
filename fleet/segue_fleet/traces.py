"""W3C trace context as one string, which envelopes and claims carry: a `traceparent`, a blank and a `tracestate`."""

import re

_PARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_STATE = re.compile(r"[ -~]{0,512}")
_HEADER = re.compile(rb"\r\ntrace(parent|state): *([^\r]*)", re.IGNORECASE)


def trace_of(parent: str, state: str = "") -> str:
    """Empty if there is no valid one."""
    if not _PARENT.fullmatch(parent := parent.strip()):
        return ""
    return f"{parent} {state}".strip() if _STATE.fullmatch(state) else parent


def trace_in(headers: bytes | None) -> str:
    """From the headers of a NATS message."""
    found = {name.lower(): value.decode(errors="replace") for name, value in _HEADER.findall(headers or b"")}
    return trace_of(found.get(b"parent", ""), found.get(b"state", ""))
