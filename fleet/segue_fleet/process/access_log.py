"""One line for each request, as `name=value` fields. It has no prompt, answer or error message."""

import json
import logging
import re

from segue_schemas.callers import key_name
from segue_schemas.records import Claim, Ending
from segue_schemas.tenants import DEFAULT_NAME

log = logging.getLogger("segue_access")
log.setLevel(logging.INFO)

_PLAIN = re.compile(r"[\w./:~-]+", re.ASCII)


def log_access(**fields: str | float | None) -> None:
    known = {name: round(value, 4) if isinstance(value, float) else value for name, value in fields.items()}
    known = {name: value for name, value in known.items() if value is not None}
    words = (f"{name}={value if _PLAIN.fullmatch(str(value)) else json.dumps(value)}" for name, value in known.items())
    log.info("%s", " ".join(words), extra={"fields": known})


def log_ending(claim: Claim, ending: Ending) -> None:
    first = claim.history[0] if claim.history else None
    first_token_at = next((each.first_token_at for each in claim.history if each.first_token_at), 0.0)
    prompt, cached, completion = claim.charges
    log_access(
        id=claim.id,
        tenant=claim.tenant or DEFAULT_NAME,
        key=key_name(claim.caller),
        ending=ending.name,
        queue_s=first.started_at - claim.queued_at if first and first.started_at else None,
        first_token_s=first_token_at - claim.queued_at if first_token_at else None,
        total_s=claim.ended_at - claim.queued_at,
        prompt_tokens=prompt,
        cached_tokens=cached,
        completion_tokens=completion,
        migrations=claim.migrations,
        pool=claim.pool or None,
        revision=claim.revision or None,
    )
