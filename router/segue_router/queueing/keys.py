"""The API keys that a router knows, and what the fleet remembers of named ones across their secrets."""

import secrets
from collections.abc import Mapping
from typing import NamedTuple

from segue_schemas.callers import Owner, is_named, unnamed_caller
from segue_schemas.records import Account


class Key(NamedTuple):
    owner: Owner
    seed: str
    """Goes into the ids of its idempotent calls, so that nobody else can work those out."""
    former: tuple[str, ...] = ()
    """The callers that its secrets were before they had its name. What they stored is this key's too."""


def keys_for(owners: Mapping[str, Owner], accounts: Mapping[str, Account]) -> dict[str, Key]:
    """Both `owners` and the result are by the digest of a secret."""
    keys = {}
    for digest, owner in owners.items():
        account = accounts.get(owner.caller)
        keys[digest] = Key(owner, account.seed, tuple(account.former)) if account else Key(owner, digest)
    return keys


def updated_accounts(
    accounts: Mapping[str, Account], owners: Mapping[str, Owner], now: float, keep_s: float
) -> dict[str, Account]:
    """A secret that has left is remembered for `keep_s`, which is as long as anything that it stored lasts."""
    holders = {unnamed_caller(digest): owner.caller for digest, owner in owners.items()}
    updated = {}
    for caller, account in accounts.items():
        gone = {name: left_at or now for name, left_at in account.former.items() if name not in holders}
        updated[caller] = Account(account.seed, {name: at for name, at in gone.items() if now - at < keep_s})
    seeds = {each.seed for each in accounts.values()}
    for digest, (caller, _) in owners.items():
        if is_named(caller):
            # With the secret's own seed, a call that was made before the key had a name can still be joined.
            account = updated.setdefault(caller, Account(secrets.token_hex(32) if digest in seeds else digest, {}))
            account.former[unnamed_caller(digest)] = 0.0
    return {caller: account for caller, account in updated.items() if account.former}
